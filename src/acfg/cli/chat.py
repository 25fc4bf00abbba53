"""`acfg chat`."""

import sys
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

import acfg
from acfg.cli import live
from acfg.cli import options as o
from acfg.cli.guidance import MENU, Selection
from acfg.cli.prompts import Chat
from acfg.cli.samplers import AUTHORS, ONE_SAMPLER, one_sampler, suggest_authors_sampler, with_authors_sampler
from acfg.cli.terminal import note, note_users_traceback, visible
from acfg.errors import PromptError, TooLongError
from acfg.method.guidance import Guidance
from acfg.method.options import Menu, accepted, name_of

COMPARED = ("none", "static", "adaptive", "random")  # and those that --guidance named
HELP = """\
/guidance NAME [SCALE [RHO]]  change the guidance: a built-in one, or a class that --guidance named
/compare [MESSAGE]            answer this, or your last message, under each guidance. The chat stays as it is
/clear                        forget the conversation
/quit                         leave, as does Ctrl-D
Ctrl-C stops an answer. End a line with \\ to go on in the next, and begin with // to send a /."""


@o.sharing(o.MODEL | MENU | o.SAMPLER | ONE_SAMPLER | AUTHORS)
def chat(
    system: Annotated[str | None, Option(help="A system message.")] = None, chat: Chat = None, **flags: Any
) -> None:
    """Talk with a chat model, and watch each answer being denoised."""
    options, menu = o.sampling_settings(flags, **one_sampler(flags)), Selection(flags, offers_all=True).menu()
    model = o.load_model(flags)

    from acfg.models import check_chat

    check_chat(model, chat, "name a chat model, such as --model GSAI-ML/LLaDA-8B-Instruct, or use `acfg generate`")
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives input() editing and history)

    talk = Conversation(model, menu, with_authors_sampler(options, flags, model), system)
    note(f"{model.name}, {talk.guidance or 'no guidance'}. /help lists the commands.")
    suggest_authors_sampler(talk.options, flags, model)
    while True:
        try:
            if not talk.handle(_read_message()):
                return
        except EOFError:
            return print()
        except KeyboardInterrupt:
            print()
        except ValueError as error:
            note_users_traceback(error)
            note(str(error))


def _read_message() -> str:
    lines = [input("you> " if sys.stdin.isatty() else "")]
    while lines[-1].endswith("\\"):
        lines[-1] = lines[-1][:-1]
        try:
            lines.append(input("...> " if sys.stdin.isatty() else ""))
        except EOFError:
            break  # what was written is still a message
    return "\n".join(lines)


class Conversation:
    def __init__(self, model: "acfg.Model", menu: Menu, options: dict[str, Any], system: str | None) -> None:
        self.model, self.menu, self.options = model, menu, options
        self.guidance = menu.build(None, {})
        self.chosen: dict[str, float] = {}  # by /guidance
        self.opening = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []
        if system:  # a template that takes none would refuse every message
            model.tokenizer.encode_chat([*self.opening, {"role": "user", "content": "Hello"}])

    def handle(self, line: str) -> bool:
        """Whether the chat goes on."""
        command, _, rest = line.strip().partition(" ")
        if command.startswith("//") or (command and not command.startswith("/")):
            message = line.replace("//", "/", 1) if command.startswith("//") else line
            asked = [*self.turns, {"role": "user", "content": message}]
            text, is_whole = self._answer(asked, self.guidance)
            if text or is_whole:
                self.turns = [*asked, {"role": "assistant", "content": text}]
            else:
                note("That message got no answer, and is not part of the conversation.")
        elif command in ("/clear", "/quit", "/exit") and rest:
            note(f"{command} takes no text. To send a message that begins with /, begin it with //.")
        elif command == "/guidance":
            self._change_guidance(*rest.split())
        elif command == "/compare":
            self._compare(rest.strip())
        elif command == "/clear":
            self.turns = []
            note("The conversation is forgotten.")
        elif command in ("/quit", "/exit"):
            return False
        elif command:
            note(HELP if command == "/help" else f"There is no command {command}.\n{HELP}")
        return True

    def _answer(self, turns: list[dict[str, str]], guidance: Guidance | None) -> tuple[str, bool]:
        """The text, and whether it is whole. Of one that Ctrl-C stopped, the part that was final."""
        from acfg.models.memory import is_out_of_memory

        try:
            steps = acfg.stream(self.model, [self.opening + turns], guidance, **self.options)
        except PromptError as error:
            if self.turns and isinstance(error.cause, TooLongError):
                raise ValueError(f"{error.cause} (/clear forgets the conversation)") from None
            raise error.cause from None
        view = live.LiveAnswer(self.model)
        try:
            view.watch(steps)
        except KeyboardInterrupt:
            note("(stopped)")
            return view.text, False
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise ValueError("out of memory (/clear forgets the conversation)") from None
        return view.text, True

    def _change_guidance(self, name: str | None = None, *values: str) -> None:
        try:
            given = dict(zip(("scale", "rho")[: len(values)], map(float, values), strict=True))
        except ValueError:
            raise ValueError("write it as: /guidance adaptive 0.5 0.7") from None
        self.guidance = self._build(name or name_of(self.guidance), given)
        self.chosen |= given
        note(f"Now: {self.guidance or 'no guidance'}")

    def _build(self, name: str, given: dict[str, float]) -> Guidance | None:
        kept = {option: value for option, value in self.chosen.items() if option in accepted(self.menu.kinds.get(name))}
        return self.menu.build(name, kept | given)

    def _compare(self, message: str) -> None:
        turns = [*self.turns, {"role": "user", "content": message}] if message else self.turns[:-1]
        if not turns:
            raise ValueError("there is nothing to answer yet: write /compare and a message")
        for name in dict.fromkeys([*COMPARED, *map(name_of, self.menu.named)]):
            print(visible(f"--- {name}"), flush=True)
            if not self._answer(turns, self._build(name, {}))[1]:
                return
