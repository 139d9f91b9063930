"""Which parameters are trained and which modules are in training mode: state that `state_dict` leaves out."""

from torch import nn

Switches = dict[str, dict[str, bool]]


def read_switches(model: nn.Module) -> Switches:
    return {
        "requires_grad": {name: parameter.requires_grad for name, parameter in model.named_parameters()},
        "training": {name: module.training for name, module in model.named_modules()},
    }


def flipped_since(before: Switches, model: nn.Module) -> Switches:
    """Checkpoints hold only these, so that they do not undo an accepted change of what a run starts with."""
    return {
        kind: {name: value for name, value in values.items() if before[kind].get(name) != value}
        for kind, values in read_switches(model).items()
    }


def set_switches(model: nn.Module, switches: Switches) -> None:
    for kind, owners in (("requires_grad", model.named_parameters()), ("training", model.named_modules())):
        for name, owner in owners:
            if name in switches.get(kind, {}):
                setattr(owner, kind, switches[kind][name])
