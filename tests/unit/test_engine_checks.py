"""Each engine's own rules for a model's context, for flags and for a deployment's addresses."""

import argparse
import contextlib
import io

import pytest

from servedeck.backends.engines.catalog import DESCRIBE_PARSER, LEADING_NUMBER, Catalog, Flag, from_argparse
from servedeck.backends.engines.registry import ENGINES
from servedeck.backends.operations.checks import flag_objection
from servedeck.backends.operations.server_specs import server_specs
from servedeck.backends.protocol.facts import ModelFacts
from servedeck.profiles.model import Profile
from servedeck.profiles.store import examples
from tests.support.described_launch import CONFIG, DescribedLaunch

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LINEAR = {"rope_type": "linear", "factor": 4.0}
ALLOWED = {"env": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "True"}}
REFUSED = [("error", "context_exceeds_model")]
WARNED = [("warning", "context_exceeds_model")]


@pytest.mark.parametrize(
    ("version", "config", "flags", "profile", "expected"),
    [
        ("0.11.0", {}, {}, {}, REFUSED),
        ("0.11.0", {"rope_scaling": YARN}, {}, {}, []),
        ("0.29.0", {"rope_parameters": YARN}, {}, {}, []),
        ("0.30.0", {"rope_scaling": YARN}, {}, {}, REFUSED),
        ("0.35.0", {"rope_scaling": YARN, "max_position_embeddings": 131072}, {}, {}, []),
        (None, {"rope_scaling": YARN}, {}, {}, WARNED),
        ("0.1.dev9+gabc", {"rope_scaling": YARN}, {}, {}, WARNED),
        ("0.35.0", {"rope_parameters": LINEAR}, {}, {}, []),
        ("0.35.0", {"rope_parameters": {"full_attention": LINEAR}}, {}, {}, []),
        ("0.35.0", {"rope_parameters": LINEAR, "model_type": "gemma3_text"}, {}, {}, REFUSED),
        ("0.35.0", {"model_max_length": 131072}, {}, {}, []),
        ("0.35.0", {"text_config": {"model_type": "gemma3_text"}}, {}, {}, []),
        ("0.35.0", {}, {}, ALLOWED, WARNED),
        ("0.35.0", {}, {"hf-overrides.max_position_embeddings": 131072}, {}, []),
        ("0.35.0", {}, {"hf-overrides": '{"max_position_embeddings": 65536}'}, {}, REFUSED),
        ("0.16.0", {}, {f"hf-overrides.rope_parameters.{key}": value for key, value in YARN.items()}, {}, []),
        ("0.11.0", {}, {"rope-scaling": YARN}, {}, []),
        ("0.35.0", {}, {"hf-config-path": "/other"}, {}, WARNED),
        ("0.35.0", {}, {}, {"command": ["./serve.sh"]}, WARNED),
    ],
)
def test_vllms_context_limit_goes_by_its_version(version, config, flags, profile, expected):
    flags = {"max-model-len": "128K", **flags}
    launch = DescribedLaunch("vllm", flags, config={**CONFIG, **config}, version=version, profile=profile)
    assert launch.verdicts() == expected


@pytest.mark.parametrize(
    ("version", "config", "flags", "expected"),
    [
        ("1.0.1", {"rope_scaling": YARN}, {}, REFUSED),
        ("1.0.1", {"rope_parameters": LINEAR}, {}, []),
        ("1.0.1", {"rope_scaling": {"type": "dynamic", "factor": 1.5}}, {}, []),
        ("1.0.1", {}, {"json-model-override-args": {"max_position_embeddings": 65536}}, []),
        ("1.0.1", {}, {"json-model-override-args": '{"vocab_size": 9}'}, REFUSED),
        ("0.4.10", {}, {}, WARNED),
    ],
)
def test_sglangs_context_limit(version, config, flags, expected):
    launch = DescribedLaunch("sglang", {"context-length": 49152, **flags}, config={**CONFIG, **config}, version=version)
    assert launch.verdicts() == expected


def test_the_eagle3_example_passes_with_the_usual_short_draft():
    (profile,) = [file.profile for file in examples() if file.name == "eagle3"]
    draft = {"draft": ModelFacts({"max_position_embeddings": 2048}, 1, "/d")}
    assert DescribedLaunch("sglang", profile.flags, profile={"env": profile.env}, models=draft).verdicts() == WARNED
    assert DescribedLaunch("sglang", profile.flags, models=draft).verdicts() == REFUSED


@pytest.mark.parametrize(
    ("engine", "flags", "expected"),
    [
        ("sglang", {"tp": 6, "attn-cp-size": 3}, []),
        ("sglang", {"tp": 6}, [("error", "parallelism_mismatch")]),
        ("vllm", {"tp": 6, "hf-overrides": {"num_attention_heads": 36, "num_key_value_heads": 6}}, []),
        ("sglang", {"mem-fraction-static": 1.2}, [("error", "bad_flag")]),
        ("sglang", {"mem-fraction-static": 1.2, "max-total-tokens": 4096}, [("warning", "bad_flag")]),
    ],
)
def test_sizes(engine, flags, expected):
    assert DescribedLaunch(engine, flags).verdicts() == expected


@pytest.mark.parametrize(
    ("engine", "name", "command", "severity"),
    [
        ("vllm", "/models/none", [], "error"),
        ("vllm", "org/model-GGUF:Q4_K_M", [], "warning"),
        ("llamacpp", "models/small/none.gguf", [], "error"),
        ("vllm", "/models/none", ["podman", "run", "--gpus", "all", "image"], "warning"),
        ("vllm", "/models/none", ["./in-container.sh"], "warning"),
    ],
)
def test_a_model_is_missing_only_where_the_engine_looks_on_the_node(engine, name, command, severity):
    models = {"model": ModelFacts(None, None, name, "missing")}
    (problem,) = DescribedLaunch(engine, models=models, profile={"command": command} if command else {}).problems()
    assert problem.severity == severity


def test_llama_servers_model_is_no_file_to_look_for_when_it_is_downloaded():
    assert ENGINES["llamacpp"].flags.models({"model": "/new.gguf", "hf_repo": "org/model"}) == {}


def test_only_sglang_warms_up_through_a_proxy():
    proxy = {"env": {"http_proxy": "http://proxy"}}
    assert DescribedLaunch("vllm", profile=proxy).problems() == []
    assert DescribedLaunch("sglang", profile=proxy).verdicts() == [("warning", "warmup_unreachable")]


def catalog_of(parser):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(DESCRIBE_PARSER, {"parser": parser})
    return from_argparse(output.getvalue())


def test_a_spelling_that_is_hidden_from_the_help_is_taken():
    parser = argparse.ArgumentParser()
    action = parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction)
    action.option_strings = ["--enable-prefix-caching"]
    catalog = catalog_of(parser)
    assert flag_objection(ENGINES["vllm"], catalog, "no-enable-prefix-caching", True) is None
    words = ENGINES["vllm"].flags.syntax.words({"enable-prefix-caching": False}, catalog)
    assert words == ["--no-enable-prefix-caching"]


def test_a_renamed_flag_is_offered_only_with_a_value_that_the_engine_has():
    parser = argparse.ArgumentParser()
    parser.add_argument("--moe-runner-backend", choices=["auto", "flashinfer_cutlass"])
    rules = ENGINES["sglang"].flags
    catalog = catalog_of(parser)
    assert rules.successor("enable-flashinfer-cutlass-moe", catalog) == "moe-runner-backend=flashinfer_cutlass"
    assert rules.successor("enable-flashinfer-trtllm-moe", catalog) is None


@pytest.mark.parametrize(
    ("command", "kind", "takes_it"),
    [
        (["/env/bin/sglang", "serve"], "llm", True),
        (["python3", "-m", "sglang.launch_server"], "llm", False),
        (["sglang", "serve"], "diffusion", None),
    ],
)
def test_sglang_serve_has_a_flag_of_its_own(command, kind, takes_it):
    catalog = ENGINES["sglang"].checks.catalog_for(Catalog([]), command, {"model_type": kind}, {})
    assert (catalog and bool(catalog.find("model-type"))) is takes_it


def test_a_number_that_llama_server_reads_in_part_is_a_warning():
    flag = Flag("ctx-size", ("--ctx-size",), "ctx_size", type=LEADING_NUMBER)
    catalog = Catalog([flag, Flag("model", ("--model",), "model")])
    (problem,) = DescribedLaunch("llamacpp", {"ctx-size": "32k"}, catalog=catalog).problems()
    assert (problem.severity, problem.message) == ("warning", "ctx-size would be read as 32.")


@pytest.mark.parametrize("address", ["fd00::1", "[fd00::1]"])
def test_an_ipv6_address_has_brackets_before_a_port_and_none_alone(address):
    def flags(engine, **keys):
        return server_specs(Profile(engine=engine, nodes=["a", "b"], **keys), None, {"a": address})[-1].flags

    assert flags("sglang")["dist-init-addr"] == "[fd00::1]:20500"
    assert flags("vllm")["master-addr"] == "fd00::1"
    roles = {"prefill": {}, "decode": {"flags": {"port": 31000}}, "router": {"flags": {"port": 8000}}}
    assert flags("sglang", roles=roles)["decode"] == [["http://[fd00::1]:31000"]]


@pytest.mark.parametrize(
    ("own", "host"), [({}, "127.0.0.1"), ({"host": "0.0.0.0"}, "0.0.0.0"), ({"prometheus-host": "::"}, "::")]
)
def test_the_routers_metrics_listen_where_the_router_does(own, host):
    roles = {"prefill": {}, "decode": {"flags": {"port": 31000}}, "router": {"flags": {"port": 8000, **own}}}
    assert server_specs(Profile(engine="sglang", roles=roles), None, {})[-1].flags["prometheus-host"] == host


@pytest.mark.parametrize(
    "flags",
    [
        {"speculative-config": {"model": "org/draft", "num_speculative_tokens": 3}},
        {"speculative-config": '{"model": "org/draft", "num_speculative_tokens": 3}'},
        {"speculative-config.model": "org/draft", "sc.num_speculative_tokens": 3},
    ],
)
def test_vllms_draft_is_found_however_its_json_is_written(flags):
    vllm = ENGINES["vllm"]
    settings = vllm.flags.settings(flags)
    assert vllm.flags.models(settings) == {"draft": "org/draft"}
    assert vllm.topology.parallelism(settings).draft_tokens == 4
