"""The commands of SGLang's router, which is a package of its own."""

from servedeck.backends.engines.catalog import DESCRIBE_PARSER, CatalogSource
from servedeck.backends.engines.program import PYTHON, SCRIPT, CommandVariant

MODULE = "sglang_router.launch_router"
IS_ROUTER = "is_router"
"""A setting that the router's command implies. Its flags may not show it, as when it discovers its workers itself."""

_CLI = rf"(?:{SCRIPT}(?:sglang-router|smg|amg)|{PYTHON}-m\x00sglang_router(?:\.cli)?)\x00"
ALONE = rf"{PYTHON}-m\x00sglang_router\.launch_router\x00|{_CLI}launch\x00"
WITH_WORKERS = rf"{PYTHON}-m\x00sglang_router\.launch_server\x00|{_CLI}server\x00"
TITLE = r"sglang::router *(?:\x00|$)"

_CATALOG = CatalogSource(
    script=(
        f"import argparse\nfrom {MODULE} import RouterArgs\n"
        "parser = argparse.ArgumentParser()\nRouterArgs.add_cli_args(parser)\n" + DESCRIBE_PARSER
    ),
    package="sglang_router",
)
_CATALOG_WITH_WORKERS = CatalogSource(
    script=(
        f"import argparse\nfrom {MODULE} import RouterArgs\nfrom sglang.srt.server_args import ServerArgs\n"
        "parser = argparse.ArgumentParser()\nServerArgs.add_cli_args(parser)\n"
        "RouterArgs.add_cli_args(parser, use_router_prefix=True, exclude_host_port=True)\n"
        "parser.add_argument('--router-dp-worker-base-port', type=int)\n" + DESCRIBE_PARSER
    ),
    package="sglang_router",
)

VARIANTS = (
    CommandVariant(ALONE, default_host="0.0.0.0", implies={IS_ROUTER: True}, catalog=_CATALOG),
    CommandVariant(WITH_WORKERS, catalog=_CATALOG_WITH_WORKERS),
    CommandVariant(TITLE, implies={IS_ROUTER: True}),
)
