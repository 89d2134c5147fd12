"""Messages typed at a terminal, with line editing and the earlier ones to recall."""

import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output


def typed_messages() -> Iterator[str]:
    """Until Ctrl-D. Pasted lines are one message. Nothing typed is written to a file."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    # Standard output is for the answers alone, unless it is the only terminal.
    screen = sys.stdout if sys.stdout.isatty() and not sys.stderr.isatty() else sys.stderr
    session = PromptSession[str](
        "> ", key_bindings=keys, output=create_output(screen), enable_suspend=True
    )
    while True:
        try:
            message = session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                print("Ctrl-D or /exit leaves.", file=screen)
        except EOFError:
            return
        else:
            if message.strip():
                yield message
