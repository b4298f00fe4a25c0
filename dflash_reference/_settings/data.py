"""The settings that say which rows are read, and from which columns."""

from dataclasses import dataclass

from .._base.errors import InputError
from .fields import Settings, setting


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    subset: str | None = setting(None, "the dataset's subset, which the hub also calls a config")
    split: str | None = setting(None, "the split of a dataset or folder", shown="train")
    messages_column: str | None = setting(None, "the column that holds the conversation")
    prompt_column: str | None = setting(None, "the column that holds the prompt")
    response_column: str | None = setting(None, "the column that holds the answer")
    text_column: str | None = setting(None, "the column that holds plain text")
    encoding: str | None = setting(None, "of text files that have no BOM", shown="UTF-8")
    skip_malformed: bool = setting(False, "count and leave out malformed rows, instead of stopping")

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = self.messages_column, self.text_column, self.prompt_column or self.response_column
        if sum(map(bool, kinds)) > 1:
            raise InputError("name the columns of one kind of row: messages, a pair, or text")
