"""A profile's [slo] and on_alert, as people type them."""

import pytest

from servedeck.backends.operations.alerting import alerting_of
from servedeck.backends.operations.draft import Draft
from servedeck.backends.operations.redaction import without_secrets
from servedeck.backends.protocol.alerts import Limits
from servedeck.backends.protocol.operations.launching import ChangeServers
from servedeck.profiles.errors import InputError
from servedeck.profiles.store import ProfileStore, profile_text, read_profile
from tests.support.restarting import up

WEBHOOK = "https://pager.invalid/hooks/T0/B0/abcdef"


def load(tmp_path, text, name="llm"):
    (tmp_path / f"{name}.toml").write_text(f'engine = "sglang"\n{text}\n')
    return read_profile(tmp_path / f"{name}.toml")


def test_limits_are_read_in_any_unit_and_inherited(tmp_path):
    load(tmp_path, '[slo]\nttft = "500 ms"\ne2e = "1m30s"\nerrors = "0.5%"', "base")
    file = load(tmp_path, 'extends = "base"\n[slo]\ntpot = "0.04S"\ntarget = 99')
    assert alerting_of(file).limits == Limits(0.5, 0.04, 90, target_pct=99, errors_pct=0.5)
    assert load(tmp_path, profile_text(file.profile).replace('engine = "sglang"', "")).profile == file.profile


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[slo]\nttft = 500", "llm.toml:3: slo.ttft: must be a time above 0 with its unit"),
        ('[slo]\nttft = "0s"', "must be a time above 0"),
        ('[slo]\nttf = "1s"', "did you mean ttft?"),
        ("[slo]\ntarget = 0.95", 'could be a share or a percentage; write 95 or "0.95%"'),
        ('[slo]\nerrors = "many"', "must be a percentage"),
        ('[slo]\non_alert = "curl x"', "on_alert is below [slo]"),
        ('on_alert = "cat >> /tmp/alerts"', "is not run by a shell, so >> means nothing"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, words):
    with pytest.raises(InputError) as raised:
        load(tmp_path, text)
    assert words in str(raised.value)


def test_a_command_may_quote_what_a_shell_would_read(tmp_path):
    file = load(tmp_path, """on_alert = "sh -c 'cat >> x | y' https://a/b?c=1&d=2#e" """)
    assert file.profile.on_alert == ["sh", "-c", "cat >> x | y", "https://a/b?c=1&d=2#e"]


def test_a_pagers_address_is_not_shown_and_survives_a_saved_edit(tmp_path):
    file = load(tmp_path, f'on_alert = ["curl", "-d", "@-", "{WEBHOOK}"]\n[slo]\nttft = "1s"  # agreed')
    assert WEBHOOK not in profile_text(without_secrets(file.profile))
    saved = Draft.of_file(file, edits=["port=9"]).save(ProfileStore(tmp_path))
    assert saved.text.startswith(file.text.rstrip())


async def test_a_launch_and_its_way_back_carry_the_alerts_but_its_record_does_not(cluster):
    cluster.profile(on_alert=["curl", WEBHOOK], slo={"ttft": "1s"})
    await up(cluster.fleet)
    await up(cluster.fleet, "max-running-requests=9")
    change = [asked for asked in cluster.local.asked if isinstance(asked, ChangeServers)][-1]
    for order in (change.launches[0], change.rollback[0].launches[0]):
        assert (order.alerting.command, order.alerting.limits.ttft_s) == (["curl", WEBHOOK], 1)
        assert not order.record.profile.unknown.keys() & {"slo", "on_alert"}
