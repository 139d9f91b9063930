"""Module paths of earlier releases. Each still imports, and gives the very module that lives elsewhere now."""

from stepkeel_base.moved import NEW_PATHS as NEW_PATHS
from stepkeel_base.moved import keep_old_paths

# Package -> its modules that were released as `engines.<module>`.
_ONCE_AT_THE_TOP = {
    "train": "averaging buffers dry_run faults learner logbook meter schedules training training_setup "
    "training_state updates",
    "report": "model_card tables trackers",
    "use": "evaluation inference predictor totals",
    "saving": "checkpoints locating resume_check run_folder saver scoreboard state_codec weights",
    "feeding": "feeds ordering plan streaming",
    "configuration": "config_files presets task_lookup",
    "runtime": "batches loaders progress ranks run_log seeding sharding signals storage",
}

keep_old_paths(
    {
        f"engines.{module}": f"engines.{package}.{module}"
        for package, modules in _ONCE_AT_THE_TOP.items()
        for module in modules.split()
    }
)
