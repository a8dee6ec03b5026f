"""Rows of a question and its answer, such as GSM8K's."""

from decimal import Decimal
from typing import Any

from sandgym.envs.datasets.set_format import TaskRecord
from sandgym.envs.grading.builtin.answers import list_boxed_answers
from sandgym.errors import ConfigError
from sandgym.tasktools.importers.columns import Columns, Row, TableSurvey

FIELDS = {
    "id": ("task_id", "id", "question_id"),
    "prompt": ("question", "problem", "prompt", "instruction", "text"),
    "answer": ("final_answer", "expected_answer", "answer"),
}
CONTEXT_COLUMNS = "choices", "options", "context", "passage"
MAX_ANSWER_CHARACTERS = 200


class AnswerRows:
    """The RowFormat of tasks that only want an answer."""

    def __init__(self, table: TableSurvey) -> None:
        self.columns = Columns(table, FIELDS, required=("prompt", "answer"))
        context = [name for name in table.find("context", CONTEXT_COLUMNS) if name in table.examples]
        if context and "prompt" not in table.mapped:
            raise ConfigError(
                f"the column {context[0]} would not be shown with the question: write the whole question into one "
                "column, and name it with --column prompt=NAME"
            )
        self.header: dict[str, Any] = {"grader": "answer"}

    @staticmethod
    def recognizes(table: TableSurvey) -> bool:
        return bool(table.find("answer", FIELDS["answer"]))

    def convert(self, row: Row, task_id: str) -> tuple[TaskRecord, None]:
        question = self.columns.read(row, "prompt").strip()
        answer = self._read_answer(row)
        for field, text in (("prompt", question), ("answer", answer)):
            if not text:
                raise ValueError(f"{self.columns.name(field)}: it is empty")
        if "\n" in answer or len(answer) > MAX_ANSWER_CHARACTERS:
            raise ValueError(
                f"{self.columns.name('answer')}: it is not one short answer, and marks none with #### or \\boxed{{}}; "
                "grade such replies with a function of your own, or a judge"
            )
        instruction = f"{question}\n\nPut your final answer in \\boxed{{}}."
        return TaskRecord(id=task_id, instruction=instruction, solution=f"\\boxed{{{answer}}}", answer=answer), None

    def _read_answer(self, row: Row) -> str:
        column, cell = self.columns.read_cell(row, "answer")
        if isinstance(cell, float):
            return f"{Decimal(repr(cell)):f}"
        if isinstance(cell, dict):
            raise ValueError(f"{column}: it is an object, and not text or a number")
        working = self.columns.read(row, "answer")
        if "####" in working:  # GSM8K's form
            return working.rpartition("####")[2].strip()
        boxed = set(list_boxed_answers(working))
        if len(boxed) > 1:
            raise ValueError(f"{column}: it has {len(boxed)} boxed answers, and only one can be compared")
        return boxed.pop() if boxed else working.strip()
