"""One round of decisions, and the passing of time."""

from hpcflow.contexts.rules.board import Board
from hpcflow.contexts.rules.dispatch import dispatch, watch

TICK = 0.1  # seconds


def decide(board: Board) -> None:
    dispatch(board)


def tick(board: Board) -> None:
    watch(board)
