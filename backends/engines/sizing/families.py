"""The architectures whose cache is known. Any other may keep more or less than its dimensions suggest."""

import re

from servedeck.backends.engines.sizing.shape import UnknownShapeError

PLAIN = frozenset(
    """apertus arcee baichuan bailingmoe bailingmoe2 cohere commandr deepseek dots1 ernie45 ernie45moe exaone flexolmo
    gemma glm glm4 glm4moe glm4v glm4vmoe gpt2 gptj gptneox granite granitemoe granitemoeshared hunyuanv1dense
    hunyuanv1moe hunyuandense hunyuanmoe hyperclovax hyv3 internlm2 internlm3 jais2 llama mimo minicpm minimaxm2
    ministral ministral3 mistral mistral3 mixtral nemotron olmo olmo2 olmoe opt phi phi2 phi3 phimoe qwen2 qwen2moe
    qwen2vl qwen25vl qwen25omni qwen3 qwen3moe qwen3omnimoe qwen3vl qwen3vlmoe seedoss smollm3 solar solaropen stablelm
    starcoder2""".split()  # noqa: SIM905
)
"""Every layer keeps keys and values, unless the config lists other kinds of layer."""
WINDOWED = {
    "cohere2": 4,
    "exaone4": 4,
    "exaonemoe": 4,
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gemma4": 6,
    "gemma4unified": 6,
    "gptoss": 2,
    "llama4": 4,
    "olmo3": 4,
}
"""Each family with its n: every nth layer attends to the whole context, and the rest to a window."""
LATENT = frozenset(
    {"deepseek2", "deepseekv2", "deepseekv3", "deepseekv32", "glm4moelite", "glmmoedsa", "kimik2", "mistral4"}
)
DELTA_NET = frozenset({"qwen3next", "qwen35", "qwen35moe"})
MAMBA = frozenset({"bamba", "falconh1", "granitehybrid", "granitemoehybrid", "jamba", "nemotronh", "nemotronhmoe"})
SHORT_CONVOLUTION = frozenset({"lfm2", "lfm2moe"})
WITH_DEFAULT_HEAD_SIZE = DELTA_NET | frozenset(
    """ernie45 gemma gemma2 gemma3 gemma3n gemma4 gemma4unified glm glm4 gptoss hyv3 llama4 minimaxm2 ministral3
    nemotronh qwen3 qwen3vl seedoss solaropen""".split()  # noqa: SIM905
)
"""If their config gives no head size, transformers uses a fixed default, not the hidden size divided by the heads."""
WITHOUT_DEFAULT_KV_HEADS = frozenset(
    """apertus arcee baichuan cohere cohere2 flexolmo gpt2 gptj gptneox granite granitemoe granitemoehybrid
    granitemoeshared hunyuanv1dense hunyuanv1moe hyperclovax jais2 llama nemotron olmo olmo2 olmo3 olmoe opt phi
    phi3""".split()  # noqa: SIM905
)
"""If their config gives no KV heads, there is one for each attention head. Other families have a fixed default."""
_KNOWN = PLAIN | WINDOWED.keys() | LATENT | DELTA_NET | MAMBA | SHORT_CONVOLUTION


def family_of(architecture: str) -> str:
    """One spelling for `qwen3_moe`, `Qwen3MoeForCausalLM` and GGUF's `qwen3moe`."""
    name = re.sub(r"(For[A-Z]|LMHead).*|_text$", "", architecture)
    family = re.sub(r"[_.-]", "", name).lower()
    if family not in _KNOWN:
        named = f"The architecture {architecture[:60]} is not known" if architecture else "It names no architecture"
        raise UnknownShapeError(f"{named}, so its cache cannot be worked out.")
    return family
