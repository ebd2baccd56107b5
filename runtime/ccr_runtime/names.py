"""The rules for domain and attribute names, shared by checkpoints, bundles and paths."""

import re
from collections.abc import Collection, Iterable, Mapping

from ccr_runtime.errors import UsageError

# A domain's name goes into file names and `-e` options, so it is one plain word.
_DOMAIN = re.compile(r"\w[\w-]{0,39}")
_ATTRIBUTE = re.compile(r"[^\s@](.{0,78}\S)?")


def check_domains(domains: Mapping[str, Collection[str]]) -> None:
    """Refuse names that could not be told apart, typed after `-e`, or used in a file name."""
    _check_distinct(domains, "domain")
    for domain, attributes in domains.items():
        if not _DOMAIN.fullmatch(domain):
            raise UsageError(f"domain {domain!r} must be at most 40 letters, digits, '_' or '-'")
        if not attributes:
            raise UsageError(f"domain {domain!r} has no attributes")
        _check_distinct(attributes, f"{domain} attribute")
        for name in attributes:
            if not _ATTRIBUTE.fullmatch(name) or not name.isprintable() or name.casefold() == "reverse":
                raise UsageError(
                    f"attribute {name!r} must be 1 to 80 printable characters, "
                    "not 'reverse' and not starting with '@'"
                )


def _check_distinct(names: Collection[str], kind: str) -> None:
    if len({name.casefold() for name in names}) < len(names):
        raise UsageError(f"{kind} names must differ in more than case: {', '.join(names)}")


def find_name(name: object, known: Iterable[str], kind: str) -> str:
    """The entry of `known` that `name` means, ignoring case."""
    known = list(known)
    wanted = name.casefold() if isinstance(name, str) else None
    for candidate in known:
        if candidate.casefold() == wanted:
            return candidate
    raise UsageError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")
