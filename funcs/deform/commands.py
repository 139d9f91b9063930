"""The recipe's tools, as `stepkeel deform <command>`."""

COMMANDS = {
    "import_checkpoint": ("funcs.deform.import_checkpoint", "Convert DRDM's released weights into a checkpoint"),
}
