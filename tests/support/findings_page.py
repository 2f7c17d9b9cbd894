"""Write docs/findings.md from the declared codes. Run this file after changing one."""

from importlib import import_module
from pathlib import Path

from checkrail.core.codes import Code, ErrorCode, InfoCode, WarningCode

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "plugins/checkrail"
PAGE = ROOT / "docs/findings.md"
SECTIONS = {
    "core": "Anywhere",
    "super_gradients": "SuperGradients",
    "detectron2": "detectron2",
    "lightgbm": "LightGBM",
    "nemo": "NeMo",
}
INTRODUCTION = """\
<!-- tests/support/findings_page.py writes this page from the declarations in each codes.py. -->

# Findings

A finding has a severity, a stable code, a place, the value, the problem and a remedy:

```
here, gamma: -1 is not in range. Give a finite number, at least 0. [bad-option]
```

| Severity | Meaning |
|---|---|
| `error` | The work stops. An error in an entry that you chose to skip becomes a warning. |
| `warning` | The work goes on. The tables say what checkrail did. |
| `info` | A fact that harms nothing |

With `--json`, a check prints `errors`, `warnings`, `counts` by code, `findings` and `summary`. Each
finding has the fields `severity`, `code`, `place`, `value`, `problem` and `remedy`.
"""


def declared(package):
    """The codes of a package, in the order in which they are written."""
    found = []
    for path in sorted((SOURCE / package).rglob("codes.py"), key=lambda path: len(path.parts)):
        name = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
        found += [code for code in vars(import_module(name)).values() if isinstance(code, Code)]
    return found


def table(codes, kind, header, last=None):
    rows = [
        f"| `{code.name}` | {code.meaning} |" + (f" {getattr(code, last)} |" if last else "")
        for code in codes
        if type(code) is kind
    ]
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *rows]
    return ["\n".join(lines) + "\n"] if rows else []


def text():
    parts = [INTRODUCTION]
    for package, title in SECTIONS.items():
        codes = declared(package)
        parts.append(f"## {title}\n")
        parts += table(codes, ErrorCode, ["Error", "Meaning"])
        parts += table(codes, WarningCode, ["Warning", "Meaning", "What checkrail did"], "outcome")
        parts += table(codes, InfoCode, ["Info", "Meaning"])
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
