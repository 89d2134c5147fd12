"""Prints an answer as it comes, and then how it was made."""

import time
from collections import Counter
from collections.abc import Generator
from contextlib import closing

import typer

from specrouter.cli.answers import Piece
from specrouter.cli.terminal import printable

_COLOURS = ("yellow", "red", "green", "cyan", "magenta", "blue")


class Display:
    """Standard output gets the answer. Thinking goes to standard error, unless it is `quiet`."""

    def __init__(self, colour: bool, quiet: bool) -> None:
        self._colour = colour
        self._quiet = quiet
        self._colours: dict[str, str | None] = {}  # A level keeps its colour from turn to turn.
        self._pieces: list[Piece] = []
        self._times: list[float] = []
        self._thinking = False  # Whether a line of thinking is open.

    @property
    def answer(self) -> str:
        """The latest, as far as it came."""
        return "".join(piece.text for piece in self._pieces)

    @property
    def was_cut(self) -> bool:
        return self._pieces[-1].finish_reason == "length"

    def show(self, pieces: Generator[Piece, None, None]) -> None:
        self._pieces, self._times = [], []
        try:
            with closing(pieces):
                for piece in pieces:
                    self._pieces.append(piece)
                    self._times.append(time.perf_counter())
                    self._print(piece)
        finally:
            self._end_thinking()
            if self._pieces:
                typer.echo()

    def report(self, err: bool = False) -> None:
        if self._quiet or not self._pieces:
            return
        tokens = Counter(level for piece in self._pieces for level, _ in piece.proposers)
        for used in self._pieces[-1].chains:
            line = f"Chain {' → '.join(used['chain'])}: {used['steps']} steps"
            typer.secho(printable(line), dim=True, err=err)
        if tokens:  # Only SpecRouter says how many tokens a piece holds.
            later = tokens.total() - len(self._pieces[0].proposers)
            seconds = self._times[-1] - self._times[0]
            speed = f", {later / seconds:.1f} tokens/s after the first" if later and seconds else ""
            typer.secho(f"{tokens.total()} tokens{speed}", dim=True, err=err)
        for level, count in tokens.most_common() if self._colour else ():
            line = printable(f"{level} proposed {count}")
            typer.secho(line, fg=self._colours[level], color=True, err=err)

    def _print(self, piece: Piece) -> None:
        for level, _ in piece.proposers:
            known = len(self._colours)  # An answer's first token is the target's, which has none.
            self._colours.setdefault(
                level, _COLOURS[(known - 1) % len(_COLOURS)] if known else None
            )
        if piece.thinking and not self._quiet:
            typer.secho(printable(piece.thinking), nl=False, dim=True, err=True)
            self._thinking = True
        if piece.text:
            self._end_thinking()
        # A parser may hold text back, and then it is not known whose it is.
        if self._colour and piece.text == "".join(text for _, text in piece.proposers):
            for level, text in piece.proposers:
                typer.secho(printable(text), nl=False, fg=self._colours[level], color=True)
        else:
            typer.echo(printable(piece.text), nl=False)

    def _end_thinking(self) -> None:
        if self._thinking:
            typer.echo("\n", err=True)
        self._thinking = False
