from hpcflow.contexts.rules.board import Board
from hpcflow.contexts.rules.model import Task


def cluster_target(board: Board, seconds: float) -> int:
    return sum(context.counters.pending_tasks for context in board.contexts.values())


def stranded(board: Board, task: Task) -> bool:
    return not any(task.needs.met_by(worker) for worker in board.workers.values())
