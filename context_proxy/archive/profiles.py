"""A user's profile for the /context endpoints: listing its statements, and adding, withdrawing and restoring one."""

from collections.abc import Iterator
from typing import NamedTuple

from context_proxy.archive.conversations import tenant_of
from context_proxy.archive.export_import import Importer
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.engine.identity import user_named
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.conversation import ConversationKey, conversation_of
from context_proxy.history.dates import as_date, day_of
from context_proxy.history.message import Message, MessageReader
from context_proxy.memory.cache import Memories, Owner
from context_proxy.memory.profile import ADDED_PREFIX, all_statements, profile_of, statement_id
from context_proxy.memory.search import Memory
from context_proxy.memory.withdrawals import withdrawal_of
from context_proxy.protocols import ADAPTERS
from context_proxy.providers.catalog import count
from context_proxy.store.driver import Store
from context_proxy.store.withdrawals import WHOLE, Withdrawal, read_withdrawals, restore, withdraw
from context_proxy.text.credentials import masked
from context_proxy.text.jsonio import Object

_LONGEST_STATEMENT = 600  # characters
_CHAT = ADAPTERS["chat"]


class Whose(NamedTuple):
    tenant: str | None  # None: whichever has such a user
    user: str  # as the application names them
    space: str = ""


class Profiles:
    def __init__(self, store: Store, memories: Memories, importer: Importer) -> None:
        self._store = store
        self._memories = memories
        self._importer = importer

    async def standing(self, whose: Whose) -> list[Object]:
        """Oldest first."""
        memory = await self._memory(whose)
        return [_row(said.text, said.message, memory) for said in await profile_of(memory)]

    async def withdrawn(self, whose: Whose) -> list[Object]:
        """Statements, and the messages that a request to forget has covered."""
        return list({row["id"]: row for _, row in await self._withdrawn(whose)}.values())

    async def add(self, whose: Whose, text: object, *, default_tenant: str) -> Object:
        """It is stored as a conversation of one message, so it is exported, copied and erased as any other is."""
        if not isinstance(text, str) or not 0 < len(text := " ".join(text.split())) <= _LONGEST_STATEMENT:
            raise invalid("text", f"must be a string of 1 to {_LONGEST_STATEMENT} characters")
        user, wanted = user_named(whose.user).id, statement_id(masked(text))
        whose = whose._replace(tenant=await tenant_of(self._store, whose.tenant, user) or default_tenant)
        await restore(
            self._store, [withdrawal for withdrawal, row in await self._withdrawn(whose) if row["id"] == wanted]
        )
        if all(row["id"] != wanted for row in await self.standing(whose)):
            name = ADDED_PREFIX + statement_id(f"{whose.space}\n{text}")
            request = _CHAT.from_export({"messages": [{"role": "user", "content": text}]})
            key = ConversationKey.of_user(whose.tenant or default_tenant, name, user)
            await self._importer.add(key, _CHAT, request, users=[whose.user], space=whose.space)
        return await self._found(whose, wanted)

    async def withdraw(self, whose: Whose, statement: str) -> None:
        """Wherever those words were said."""
        await self._found(whose, statement)
        memory = await self._memory(whose)
        meant = [said for said in await all_statements(memory) if said.id == statement]
        rows = await run_heavy(lambda: [withdrawal_of(said.message, memory.reader, said.start) for said in meant])
        await withdraw(self._store, rows)

    async def restore(self, whose: Whose, statement: str) -> None:
        rows = [withdrawal for withdrawal, row in await self._withdrawn(whose) if row["id"] == statement]
        if not rows:
            raise ProxyError(404, "statement_not_found", "This user has no withdrawn statement with that ID.")
        await restore(self._store, rows)

    async def _found(self, whose: Whose, statement: str) -> Object:
        for row in await self.standing(whose):
            if row["id"] == statement:
                return row
        raise ProxyError(404, "statement_not_found", "This user's profile has no statement with that ID.")

    async def _withdrawn(self, whose: Whose) -> list[tuple[Withdrawal, Object]]:
        memory = await self._memory(whose)
        statements = {(said.message.index, said.start): said.text for said in await all_statements(memory)}

        def rows() -> Iterator[tuple[Withdrawal, Object]]:
            for place, (withdrawal, message, _) in memory.covered.items():
                text = memory.reader.text(message) if withdrawal.start == WHOLE else statements.get(place)
                if text is not None:
                    yield withdrawal, _row(text, message, memory)

        return await run_heavy(lambda: list(rows()))

    async def _memory(self, whose: Whose) -> Memory:
        user = user_named(whose.user).id
        owner = Owner(await tenant_of(self._store, whose.tenant, user) or "", user)
        reader, opened = MessageReader(_CHAT.name, _CHAT.read, count), await self._memories.open(owner, but=0)
        memory = Memory(self._memories, opened, 0, (), reader, space=whose.space)
        await memory.withdraw(await read_withdrawals(self._store, *owner))
        return memory


def _row(text: str, message: Message, memory: Memory) -> Object:
    return {
        "id": statement_id(text),
        "text": text[: 4 * _LONGEST_STATEMENT],
        "date": as_date(day_of(memory.time_of(message) or 0)).isoformat(),
        "conversation": memory.pasts[conversation_of(message.index)].name,
    }
