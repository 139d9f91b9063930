import re

from engines.configuration.presets import BUILT_IN_FOLDER, presets_in
from tests.devices import sharded
from tests.support.processes import Job, run

SMOKE = [name for name in presets_in(BUILT_IN_FOLDER) if name.endswith("/smoke")]


def test_every_smoke_preset_trains_sharded_as_it_does_whole(tmp_path):
    output = Job(tmp_path, *SMOKE, ranks=2, program=sharded.compare_presets).wait(900).expect().output
    found = re.findall(r"compared (\S+) (\w+) (\S+) (\S+)", output)
    assert {case[:2] for case in found} == {(preset, name) for preset in SMOKE for name in sharded.OPTIMIZERS}
    # The last figure is the distance to the other optimizer's weights, which shows that the weights have moved.
    assert [case for case in found if not float(case[2]) < 1e-5 < 1e-4 < float(case[3])] == []


def test_ranks_may_use_different_parameters_and_one_process_may_mix_runs(tmp_path):
    run(tmp_path, ranks=2, program=sharded.compare_branching)
