"""`stepkeel volume COMMAND`."""

COMMANDS = {
    "preview": ("funcs.volume.preview", "write a sheet of augmented training samples"),
    "import_nz": ("funcs.volume.import_nz", "turn a UNet Studio model into a checkpoint"),
    "export_nz": ("funcs.volume.export_nz", "write a trained model for UNet Studio"),
}
