"""The model cannot be read, or cannot be run."""

from __future__ import annotations

from servedeck.backends.engines.reading.causes.row import Cause, Variant
from servedeck.backends.engines.reading.patterns import any_case
from servedeck.backends.protocol.report import Fix

MODEL_UNSUPPORTED = Cause(
    "model_unsupported",
    "This engine cannot run the model as it is set up.",
    patterns=any_case(
        r"architectures? .{0,200}not supported for now",
        r"does not recognize this architecture",
        r"\b(pass|set|setting|use|using|add|requires?) .{0,80}trust[_-]remote[_-]code",
        r"contains custom code",
        r"weights were not initiali",
        r"No compressed-tensors compatible",
        r"Cannot find model module",
        r"has no (SGLang|vLLM) implementation and",
        r"unknown quantization",
        r"unsupported model (type|architecture)",
        r"Unrecognized (model in|(configuration|processing) class)",
        r"no module or parameter named",
        r"Unknown RoPE scaling type",
        r"No model architectures are specified",
        r"unsupported architectures",
        r"\barchitecture (?!sm|compute|gfx)\S+ (is )?not supported",
        r"Transformers implementation .{0,80}not compatible with",
        r"Unexpected weight: ",
        r"Tokenizer class \S+ does not exist",
        r"KeyError: '[\w.]+\.(weight|bias|\w*scale\w*|qweight)[\w.]{0,60}'",
    ),
    engine_patterns={
        "llamacpp": any_case(
            r"unknown (model architecture|pre-tokenizer)",
            r"wrong number of tensors",
            r"missing tensor",
            r"key not found in model",
            r"has wrong shape",
            r"has invalid ggml type",
            r"unknown projector type",
        )
    },
    weak_patterns=any_case(r"failed to load (CLIP|multimodal) model"),
    fixes=(Fix((), "Upgrade the engine and its libraries: the model is probably newer than they are."),),
)

MODEL_UNAVAILABLE = Cause(
    "model_unavailable",
    "The model's files could not be found, fetched or read.",
    patterns=any_case(
        r"gated ?repo",
        r"Re(pository|vision)NotFound",
        r"Repository Not Found",
        r"HFValidationError",
        r"Repo id must",
        r"LocalEntryNotFound",
        r"not a local folder",
        r"Can't load (the )?(config|tokenizer|model)",
        r"cannot find any model weights",
        r"does not appear to have a file named",
        r"couldn't connect to .{0,20}http",
        r"OfflineModeIsEnabled",
        r"SafetensorError",
        r"Invalid repository ID",
        r"Incorrect path_or_model_id",
        r"(40[134]) Client Error",
        r"HTTPSConnectionPool\(host='(hugg|hf)",
        r"No such file or directory.{0,300}(\.safetensors|config\.json|\.gguf|tokenizer)",
        r"deserializing header",
        r"No supported config format",
        r"is not a valid JSON file",
        r"PytorchStreamReader failed",
        r"HfHubHTTPError",
        r"CAS service error",
        r"error occurred while downloading",
        r"Connection.{0,300}\(Request ID: ",
    ),
    engine_patterns={
        "llamacpp": any_case(
            r"failed to open GGUF",
            r"invalid magic",
            r"failed to read (magic|header|key-value pairs|tensor (info|data))",
            r"not within the file bounds",
            r"failed to download",
            r"--model is required",
            r"llama_model_loader: failed to load model",
            r"error loading model: failed to open",
            r"error from HF API",
        )
    },
    fixes=(Fix((), "Check the path and its mount; for a hub model the name, the licence and HF_TOKEN."),),
    variants=(
        Variant(
            any_case(
                r"invalid magic",
                r"failed to read (magic|header|key-value pairs|tensor (info|data))",
                r"not within the file bounds",
                r"deserializing header",
                r"is not a valid JSON file",
                r"PytorchStreamReader failed",
            ),
            "A file of the model is damaged, cut off, or of another format.",
            (
                Fix((), "Compare its size with the original, and download it again. A git clone needs `git lfs pull`."),
                Fix((), "Check that the path is of the engine's format: a GGUF file, or a folder with config.json."),
            ),
        ),
        Variant(
            any_case(r"gated ?repo"),
            "The hub gives this model only to accounts that have accepted its licence.",
            (Fix((), "Accept the licence on the model's page, and give the server that account's HF_TOKEN."),),
        ),
        Variant(
            any_case(r"OfflineModeIsEnabled", r"outgoing traffic has been disabled"),
            "The model is not in the cache, and offline mode forbids fetching it.",
            (Fix((), "Download it first, or point HF_HOME at the cache that has it, or unset HF_HUB_OFFLINE."),),
        ),
        Variant(
            any_case(
                r"(5\d\d Server|429 Client) Error",
                r"couldn't connect to .{0,20}http",
                r"HTTPSConnectionPool",
                r"CAS service error",
                r"error occurred while downloading",
                r"Connection.{0,300}\(Request ID: ",
            ),
            "The model hub could not be reached, or failed to answer.",
            (
                Fix((), "Launch again in a while. If it lasts, check this node's network and proxy."),
                Fix(("env.HF_HUB_OFFLINE=1",), "Does not contact the hub. The model must be in the cache already."),
            ),
        ),
    ),
)
