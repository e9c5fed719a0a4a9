"""Stored conversations, for people: listed, explained, exported, imported and deleted."""

import asyncio
import time
from copy import copy

from context_proxy.errors import ProxyError, StoreError, invalid
from context_proxy.history.conversation import ClientStyle, ConversationKey
from context_proxy.history.resolving import IncomingMessages, extend
from context_proxy.limits import check_name, is_name
from context_proxy.protocols.adapter import ProtocolAdapter, Request
from context_proxy.service.conversations import Conversations
from context_proxy.service.explanation import Explanation, Selection, ledger_row
from context_proxy.service.means import Means
from context_proxy.service.recording import Record, Recording
from context_proxy.store.rows import Overview
from context_proxy.telemetry.observer import DegradedMode
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

SWEEP_SECONDS = 60
_SWEEP_BATCH = 100


class Archive:
    """A tenant of None stands for every tenant."""

    def __init__(self, means: Means, conversations: Conversations) -> None:
        self._means, self._store, self._conversations = means, means.store, conversations

    async def page(self, tenant: str | None, search: str, after: str, limit: int) -> Object:
        try:
            updated, _, uid = after.partition("_")
            before = (float(updated), min(abs(int(uid)), 2**62)) if after else None
        except ValueError:
            raise invalid("after", "must be the 'next' value of an earlier page") from None
        found = await self._store.overviews(tenant, None, "".join(filter(str.isprintable, search)), before, limit + 1)
        last = found[limit - 1] if len(found) > limit else None
        rows = [describe(overview) for overview in found[:limit]]
        return {"object": "list", "data": rows, "has_more": bool(last), "next": last and f"{last.updated!r}_{last.uid}"}

    async def find(self, tenant: str | None, name: str, preferred: str = "") -> Overview:
        """Where several tenants use the name, the `preferred` one's is meant."""
        found = await self._store.overviews(tenant, name, "", None, 2) if is_name(name) else []
        if not found:
            raise ProxyError(404, "conversation_not_found", f"There is no conversation {name[:256]!r}.")
        if len(found) > 1 and not (found := await self._store.overviews(preferred, name, "", None, 1)):
            raise ProxyError(
                409, "ambiguous_conversation", f"Several tenants have a conversation {name!r}. Name the tenant."
            )
        return found[0]

    async def ledger(self, overview: Overview, start: int, limit: int) -> Object:
        entries = await self._store.entries(overview.uid, start, limit)
        rows = [ledger_row(number, entry) for number, entry in enumerate(entries, start + 1)]
        return {"object": "list", "data": rows, "has_more": start + len(rows) < overview.requests}

    async def explain(self, overview: Overview, number: int, selection: Selection) -> Object:
        entries = await self._store.entries(overview.uid, number - 1, 1) if 0 < number <= overview.requests else []
        if not entries:
            raise ProxyError(404, "request_not_found", f"This conversation's requests are 1 to {overview.requests}.")
        conversation = copy(
            (await self._conversations.open(ConversationKey(overview.tenant, overview.name))).conversation
        )
        if conversation.state.uid != overview.uid:
            raise ProxyError(404, "conversation_not_found", "The conversation has just been deleted.")
        system_messages = jsonio.loads(await self._store.preamble(overview.uid, entries[0].preamble) or b"[]")
        explanation = Explanation(
            conversation, entries[0], self._means.adapters[entries[0].protocol], self._means.count
        )
        return {
            "request": ledger_row(number, entries[0]),
            **await asyncio.to_thread(explanation.describe, system_messages, selection),
        }

    async def export(self, overview: Overview) -> Object:
        conversation = copy(
            (await self._conversations.open(ConversationKey(overview.tenant, overview.name))).conversation
        )
        items = await asyncio.to_thread(lambda: [node.item() for node in conversation.branch])
        adapter = self._means.adapters[conversation.state.protocol or overview.protocol]
        return adapter.export(jsonio.loads(conversation.preamble or b"[]"), items)

    async def add(self, key: ConversationKey, adapter: ProtocolAdapter, request: Request) -> None:
        check_name("id", key.name)
        check_name("tenant", key.tenant)
        live = await self._conversations.open(key)
        if live.conversation.state.messages:
            raise ProxyError(409, "conversation_exists", f"There is already a conversation {key.name!r}.")
        if not request.items:
            raise invalid("messages", "holds only system messages")
        sent = IncomingMessages(
            request.items, adapter.name, adapter.read, self._means.count, "messages", request.offset
        )
        path = await asyncio.to_thread(extend, [], sent, 0)
        record = Record(
            adapter,
            path,
            jsonio.dumps(request.system_messages) if request.system_messages else b"",
            ClientStyle.UNKNOWN,
        )
        await Recording(self._means, self._conversations).commit(live, record)

    async def delete(self, overview: Overview) -> None:
        key = ConversationKey(overview.tenant, overview.name)
        await self._store.delete(key)
        self._conversations.forget(key)

    async def response(self, tenant: str, response_id: str) -> bytes:
        found = (await self._store.handles(tenant, [response_id])).get(response_id) if is_name(response_id) else None
        if not found or found[1].body is None:
            raise ProxyError(404, "response_not_found", f"No stored response has the ID {response_id[:256]!r}.")
        return found[1].body

    async def delete_response(self, tenant: str, response_id: str) -> None:
        await self.response(tenant, response_id)
        await self._store.delete_handle(tenant, response_id)

    async def sweep(self) -> None:
        """Applies `retention_days`, and frees what has been idle."""
        days = self._means.settings.retention_days
        self._conversations.drop_idle()
        try:
            while keys := await self._store.expire(time.time() - days * 86400 if days else 0.0, _SWEEP_BATCH):
                for key in keys:
                    self._conversations.forget(key)
        except StoreError as error:
            self._means.observer.degraded(
                DegradedMode.STORE, "", f"{error.message} Old conversations are removed later."
            )

    async def sweep_forever(self) -> None:
        days = self._means.settings.retention_days
        while True:
            await self.sweep()
            await asyncio.sleep(max(1.0, min(SWEEP_SECONDS, days * 86400 / 2 if days else SWEEP_SECONDS)))


def describe(overview: Overview) -> Object:
    return {
        "id": overview.name,
        "tenant": overview.tenant,
        "title": overview.title,
        "route": overview.route,
        "protocol": overview.protocol,
        "created": overview.created,
        "updated": overview.updated,
        "messages": overview.length,
        "requests": overview.requests,
        "compressions": overview.compressions,
        "original_tokens": overview.original,
        "forwarded_tokens": overview.forwarded,
        "summariser_input_tokens": overview.summariser_input,
        "summariser_output_tokens": overview.summariser_output,
        "saved_tokens": overview.original - overview.forwarded - overview.summariser_input - overview.summariser_output,
        "saved_usd": overview.saved,
    }
