"""Whatever is typed, clicked, pasted or resized, the console neither crashes nor fails to draw."""

import os
import random

import pytest
from textual import events

from servedeck.tui.keymap import BY_ACTION, PANES
from tests.support import still_cluster
from tests.support.memory.node import PORT
from tests.support.memory.runs import Fails, Launch

KEYS = [*(key.key for key in BY_ACTION.values()), *map(str, range(len(PANES))), *"jkjkyynF=0.5", "up", "down"]
KEYS += (
    ["escape"] * 14 + ["enter"] * 4 + ["tab", "shift+tab", "backspace", "home", "pageup", "pagedown", "ctrl+q", "alt+R"]
)
PASTES = ["", "y\ny", "[/bold] \x1b[2J", "vllm serve /m --port x", "./serve.sh --tp 2", "'", "模型 ❤️ " * 300]
PASTES += ["python3 -m sglang.launch_server --model-path /m --port 30005"]
SIZES = [(1, 1), (12, 5), (40, 10), (69, 20), (80, 23), (80, 23), (129, 34), (130, 33), (160, 47), (200, 50)]
STEPS = int(os.environ.get("SERVEDECK_STORM_STEPS", 250))
SEEDS = range(int(os.environ.get("SERVEDECK_STORM_SEEDS", 2)))


def _use_mouse(app, chance):
    x = chance.randrange(app.size.width)
    y = chance.randrange(app.size.height)
    far_x = chance.randrange(app.size.width)
    gestures = [
        [(events.MouseDown, x, y), (events.MouseUp, x, y)] * chance.choice([1, 1, 2]),
        [(events.MouseDown, x, y), (events.MouseMove, far_x, y // 2), (events.MouseUp, far_x, y // 2)],
        [(chance.choice([events.MouseScrollDown, events.MouseScrollUp]), x, y)],
    ]
    for kind, at_x, at_y in chance.choice(gestures):
        app.post_message(kind(None, at_x, at_y, 0, 0, 1, False, False, False))


def _change_a_node(cluster, chance):
    node = chance.choice(list(cluster.nodes.values()))
    running = node.running()
    match chance.randrange(6):
        case 0 if running:
            chance.choice(running).fail()
        case 1:
            node.next_launches(chance.choice([Fails(), Launch.HANGS]))
        case 2:
            node.drop_link()
            node.is_reachable = True
        case _:
            node.advance(3)


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_storm_of_keys_clicks_pastes_and_resizes(cluster, memory_console, seed):
    chance = random.Random(seed)
    await still_cluster.set_up(cluster)
    cluster.local.start_by_hand(port=PORT + 2)
    (cluster.config_dir / "profiles" / "broken.toml").write_text("engine = [")
    for node in cluster.nodes.values():
        node.refuses_the_rest = True
    async with memory_console("local", "a", "b") as operator:
        app = operator.app
        exit_app = app.exit
        app.exit = lambda return_code=0: return_code and exit_app()
        panes_seen = set()
        for _ in range(STEPS):
            kind = chance.random()
            if kind < 0.7:
                await operator.press(*chance.choices(KEYS, k=chance.choice([1, 1, 2, 5])))
            elif kind < 0.85:
                _use_mouse(app, chance)
            elif kind < 0.89:
                app.post_message(events.Paste(chance.choice(PASTES)))
            elif kind < 0.94:
                await operator.pilot.resize_terminal(*chance.choice(SIZES))
            else:
                _change_a_node(cluster, chance)
            panes_seen.add(app.main.pane_name)
            if app.crash:
                raise app.crash
        app.exit = exit_app
        assert len(panes_seen) > len(PANES) // 2
