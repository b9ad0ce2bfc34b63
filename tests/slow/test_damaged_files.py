"""No damaged file keeps a server from being launched and measured."""

from tests.real.test_look_ups import WRONG_SHAPES, damage_each_file


def test_a_launch_and_a_benchmark_after_each_wrong_shape(box):
    damage_each_file(box, launch_after=[name for name, _, _ in WRONG_SHAPES])
