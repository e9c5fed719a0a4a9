"""Finds messages by the words that their notes share with the question and its query words."""

from context_proxy.planning.checkpoint import Passage
from context_proxy.recall.keys.notebook import Notebook
from context_proxy.recall.keys.query_writer import QueryWriter
from context_proxy.recall.query import RecallQuery, Scope
from context_proxy.recall.ranking import Ranking
from context_proxy.recall.source import Source
from context_proxy.recall.terms import subject_terms


class KeySearch(Source):
    def __init__(self, notebook: Notebook, query_writer: QueryWriter) -> None:
        self._notebook = notebook
        self._query_writer = query_writer

    def applies(self, query: RecallQuery) -> bool:
        return bool(query.settings.notes_route or query.settings.query_route)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        asked = {*subject_terms(query.question()), *await self._query_writer.words(query)}
        scores = {
            Passage(index): 1.0
            for note in await self._notebook.notes(query)
            if asked.intersection(subject_terms(note.text))
            for index in note.messages
            if query.checkpoint.is_hidden(index)
        }
        return [Ranking("notes", scores)]

    def index_ahead(self, scope: Scope) -> None:
        self._notebook.write_ahead(scope)
