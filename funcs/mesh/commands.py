"""The recipe's tools, as `stepkeel mesh <command>`."""

COMMANDS = {
    "fetch": ("funcs.mesh.photo.fetch", "Download the keypoint models of mesh/photo and mesh/photo_heavy"),
    "labels": ("funcs.mesh.labels", "Turn inference results into a model-labelled set to train SAT-HMR on"),
    "import_checkpoint": ("funcs.mesh.import_checkpoint", "Convert SAT-HMR's released weights into a checkpoint"),
    "bake_body": ("funcs.mesh.bake_body", "Rebuild the open body from NAVER's Anny"),
}
