"""The nova-uniserver program, which holds the commands."""

import importlib.metadata
import warnings

from cliff import app, commandmanager


class App(app.App):
    """The program. It prints an exception as one line on standard error and exits 1."""

    def __init__(self) -> None:
        super().__init__(
            description="Host-failure handling for Nova.",
            version=importlib.metadata.version("nova-uniserver"),
            command_manager=commandmanager.CommandManager("nova_uniserver.commands"),
            deferred_help=True,
        )

    def initialize_app(self, argv: list[str]) -> None:
        if not self.options.debug:
            # What libraries deprecate is nothing that an operator can fix.
            warnings.simplefilter("ignore")

    def interact(self) -> None:
        """Without a command, show the help rather than a prompt."""
        self.run_subcommand(["help"])
