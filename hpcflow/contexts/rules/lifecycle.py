from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.board import Board
from hpcflow.contexts.rules.model import DEFAULT, Context
from hpcflow.contexts.rules.spec import suggestion


def find(board: Board, name: str | None, closed: bool = False) -> Context:
    name = DEFAULT if name is None else name
    context = board.contexts.get(name) or (board.closed.get(name) if closed else None)
    if context is None:
        raise ContextError(f"There is no context {name!r}. {suggestion(name, board.contexts)}")
    return context


def client_left(board: Board, client: str) -> None:
    board.default.client_clocks.pop(client, None)
