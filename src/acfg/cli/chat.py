"""`acfg chat`."""

import sys
from contextlib import suppress
from typing import Annotated, Any

from typer import Exit, Option

import acfg
from acfg.cli import building
from acfg.cli import options as o
from acfg.cli.terminal import LiveAnswer, note, print_user_traceback, visible
from acfg.errors import PromptError, TooLongError
from acfg.method.guidance import Guidance
from acfg.method.options import Menu, accepted, name_of

COMPARED = ("none", "static", "adaptive", "random")  # /compare also runs the guidances that --guidance named
HELP = """\
/guidance NAME [SCALE [RHO]]  switch to a built-in guidance, or to a class that --guidance named
/compare [MESSAGE]            answer MESSAGE, or your last one, with each guidance, outside the conversation
/clear                        forget the conversation
/quit                         leave (or press Ctrl-D)
Ctrl-C stops an answer. End a line with \\ to continue on the next line. Type // to start a message with /."""


@o.with_flags(o.MODEL | o.GUIDANCE_MENU | o.SAMPLER | o.ONE_SAMPLER | o.AUTHORS)
def chat(
    system: Annotated[str | None, Option(help="A system message.")] = None, chat: o.Chat = None, **flags: Any
) -> None:
    """Talk with a chat model, and watch each answer being denoised."""
    options = building.sampling_settings(flags, sampler=building.one_sampler(flags))
    menu, model = building.guidance_menu(flags), building.load_model(flags)
    note(building.describe(model))

    from acfg.sampling.plan import settings_for
    from acfg.settings import Settings

    model.check_chat(chat, "name a chat model, such as --model GSAI-ML/LLaDA-8B-Instruct, or use `acfg generate`")
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives input() editing and history)

    options, advice = building.with_authors_sampler(options, flags, model)
    settings_for(model, Settings.of(options))  # a bad setting ends the command, and not each message
    conversation = Conversation(model, menu, options, system)
    note(f"{model.name}, {conversation.guidance or 'no guidance'}. /help lists the commands.")
    note(advice)
    while True:
        try:
            conversation.handle(_read_message())
        except EOFError:
            return print()
        except KeyboardInterrupt:
            print()
        except ValueError as error:
            print_user_traceback(error)
            note(str(error))


def _read_message() -> str:
    lines = [input("you> " if sys.stdin.isatty() else "")]
    while lines[-1].endswith("\\"):
        lines[-1] = lines[-1][:-1]
        try:
            lines.append(input("...> " if sys.stdin.isatty() else ""))
        except EOFError:
            break  # send the lines typed so far
    return "\n".join(lines)


class Conversation:
    def __init__(self, model: "acfg.Model", menu: Menu, options: dict[str, Any], system: str | None) -> None:
        self.model, self.menu, self.options = model, menu, options
        self.guidance = menu.build(None, {})
        self.chosen_options: dict[str, float] = {}  # the options set by /guidance
        self.system_messages = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []
        if system:  # fail now if the chat template does not allow a system message
            model.tokenizer.encode_chat([*self.system_messages, {"role": "user", "content": "Hello"}])

    def handle(self, line: str) -> None:
        """Answer a message or run a command."""
        command, _, rest = line.strip().partition(" ")
        if command.startswith("//") or (command and not command.startswith("/")):
            message = line.replace("//", "/", 1) if command.startswith("//") else line
            turns_so_far = [*self.turns, {"role": "user", "content": message}]
            text, is_complete = self._answer(turns_so_far, self.guidance)
            if text or is_complete:
                self.turns = [*turns_so_far, {"role": "assistant", "content": text}]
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
            raise Exit
        elif command:
            note(HELP if command == "/help" else f"There is no command {command}.\n{HELP}")

    def _answer(self, turns: list[dict[str, str]], guidance: Guidance | None) -> tuple[str, bool]:
        """Return the answer and whether it is complete. After Ctrl-C, it holds only the text that was already final."""
        from acfg.models.memory import is_out_of_memory

        view = LiveAnswer(self.model)
        try:
            view.watch(acfg.stream(self.model, [self.system_messages + turns], guidance, **self.options))
        except PromptError as error:
            if self.turns and isinstance(error.cause, TooLongError):
                raise ValueError(f"{error.cause} (/clear forgets the conversation)") from None
            raise error.cause from None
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
            raise ValueError("expected /guidance NAME [SCALE [RHO]], as in: /guidance adaptive 0.5 0.7") from None
        self.guidance = self._build_guidance(name or name_of(self.guidance), given)
        self.chosen_options |= given
        note(f"Now: {self.guidance or 'no guidance'}")

    def _build_guidance(self, name: str, given: dict[str, float]) -> Guidance | None:
        allowed = accepted(self.menu.kinds.get(name))
        kept = {option: value for option, value in self.chosen_options.items() if option in allowed}
        return self.menu.build(name, kept | given)

    def _compare(self, message: str) -> None:
        turns = [*self.turns, {"role": "user", "content": message}] if message else self.turns[:-1]
        if not turns:
            raise ValueError("there is nothing to answer yet: write /compare and a message")
        for name in dict.fromkeys([*COMPARED, *map(name_of, self.menu.named)]):
            print(visible(f"--- {name}"), flush=True)
            if not self._answer(turns, self._build_guidance(name, {}))[1]:
                return
