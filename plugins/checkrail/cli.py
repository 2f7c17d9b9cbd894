"""The `checkrail` command. Each framework's subcommands come from an entry point."""

from __future__ import annotations

import io
import json
import logging
import sys
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

from checkrail.core import discovery
from checkrail.core.console.check_output import json_option
from checkrail.core.console.listing import inventory
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import printable
from checkrail.core.io import cache
from checkrail.core.io.cache_folders import cache_folder
from checkrail.core.options import suggest

_COMMANDS = "checkrail.commands"


class _Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*self.commands, *discovery.declared(_COMMANDS)]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        entry = discovery.declared(_COMMANDS).get(cmd_name)
        if cmd_name in self.commands or entry is None:
            return self.commands.get(cmd_name)
        with discovery.reporting_failure(entry):
            command = entry.load()
            if not isinstance(command, click.Command):
                raise TypeError("it is not a click command")
            return command
        return None

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        known = self.list_commands(ctx)
        if args[0] not in known and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. {suggest(args[0], known)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CheckrailError as refusal:
            raise click.ClickException(str(refusal)) from refusal


class _PrintableFormatter(logging.Formatter):
    """Names from a user's files reach the log, and must not drive the terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, record.message.split("\n")))


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="checkrail")
def main() -> None:
    """Plugins for SuperGradients, detectron2, LightGBM and NeMo."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name from a user's file may be in a script that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())
    logging.basicConfig(handlers=[handler])
    discovery.logger.setLevel(logging.INFO)


@main.command("list")
@click.argument("name", required=False)
@json_option
def list_plugins(name: str | None, as_json: bool) -> None:
    """Show the plugins, or those of one NAME or framework, and how a config names them."""
    listings = list(inventory())
    if name is not None:
        known = {word for listing in listings for word in (listing.name, listing.framework)}
        wanted = name if name in known else name.replace("-", "_")
        if wanted not in known:
            raise click.UsageError(f"No plugin or framework {name!r}. {suggest(name, known)}")
        listings = [listing for listing in listings if wanted in (listing.name, listing.framework)]
    if as_json:
        click.echo(json.dumps([asdict(listing) for listing in listings], indent=2))
        return
    rows = []
    for plugin in listings:
        installed = "yes" if plugin.installed else "no"
        cells = (plugin.name, plugin.framework, installed, plugin.config_line)
        rows.append([printable(cell) for cell in cells])
    headers = ("NAME", "FRAMEWORK", "INSTALLED", "CONFIG LINE")
    click.echo(tabulate(rows, headers, tablefmt="plain", disable_numparse=True))


@main.command()
@click.argument("name", required=False)
def configs(name: str | None) -> None:
    """Print the paths of the shipped configs, or of the one called NAME."""
    folder = Path(str(files("checkrail_configs")))
    shipped = {path.stem: path for path in sorted(folder.glob("checkrail_*"))}
    if name is None:
        for path in shipped.values():
            click.echo(path)
    elif Path(name).stem in shipped:
        click.echo(shipped[Path(name).stem])
    else:
        raise click.UsageError(f"No config {name!r}. {suggest(name, shipped)}")


@main.command("cache")
@click.option("--clear", is_flag=True, help="Remove the entries that no job is using.")
def show_cache(clear: bool) -> None:
    """List what is cached."""
    count = size = 0
    for entry in cache.listings():
        sources = "unfinished or damaged"
        if entry.sources is not None:
            sources = f"from {', '.join(entry.sources[:3])}"
            if len(entry.sources) > 3:
                sources += f" and {len(entry.sources) - 3:,} more"
        click.echo(printable(f"{entry.folder}: {entry.size / 2**20:,.1f} MiB, {sources}"))
        if clear and not cache.remove_unused(entry.folder):
            click.echo("  kept: it is in use, or it cannot be locked or removed here")
        else:
            count += 1
            size += entry.size
    verb = "Removed" if clear else "Found"
    click.echo(printable(f"{verb} {count:,} in {cache_folder()}: {size / 2**20:,.1f} MiB"))
