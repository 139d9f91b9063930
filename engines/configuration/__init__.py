"""From presets, files and overrides to a Config and a Task."""
