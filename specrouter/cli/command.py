"""How every command reads its options, and shows them in groups."""

import re
from typing import Any

from typer.core import TyperCommand

from specrouter.cli.flags import is_typed
from specrouter.cli.other_servers import in_our_words

# An option that is in no group is among the common ones.
_GROUPS = {
    "Several models": "--models-dir --max-loaded --keep-alive",
    "Models and prompts": "--target --quantization --served-model-name --chat-template "
    "--generation-config --override-generation-config --hub-kernels",
    "Access": "--admin-key --allow-origin --allow-host --root-path",
    "Memory and caches": "--kv-memory --kv-dtype --prefix-cache --disk-cache --state-dir",
    "Load and time limits": "--max-running --max-queue --request-timeout --drain-timeout "
    "--step-timeout --replicas --ray-address",
    "Kernels and routing": "--backend --instruction-set --length-policy --profile",
    "Logs": "--log-format --log-steps",
}
# Once one of these is typed, the variables of the others do not count.
_NAMING_THE_MODEL = {"model", "pool", "target"}
_NAMES_WIDTH = 26
# typer's notation, such as <list[str]> and 0<=x<=65535. A value out of range gets its own error.
_TYPE = re.compile(r"<(?:list\[)?(\w+)(?:\]| range)?>")
_RANGE = re.compile(r"(; )?([\d.]+<=)?x[<>]=[\d.]+")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: Any = [param for param in self.params if param.param_type_name == "option"]
        takes_value = {name: not option.is_flag for option in options for name in option.opts}
        rest = super().parse_args(ctx, in_our_words(args, takes_value))
        if typed := {name for name in _NAMING_THE_MODEL if is_typed(ctx, name)}:
            ctx.params |= dict.fromkeys(ctx.params.keys() & _NAMING_THE_MODEL - typed)
        return rest

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Common options": []}
        groups |= {title: [] for title in _GROUPS}
        for param in self.get_params(ctx):
            titles = (title for title, names in _GROUPS.items() if param.opts[0] in names.split())
            is_option = param.param_type_name == "option"
            if record := param.get_help_record(ctx):
                names, text = record[0], _RANGE.sub("", record[1]).replace("[]", "").rstrip()
                title = next(titles, "Common options") if is_option else "Arguments"
                groups[title].append((_TYPE.sub(r"<\1>", names), text))
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=_NAMES_WIDTH)
