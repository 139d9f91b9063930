"""The recipe's tools, as `stepkeel lidar <command>`."""

COMMANDS = {
    "import_checkpoint": ("funcs.lidar.import_checkpoint", "Convert OpenPCSeg's released weights into a checkpoint"),
}
