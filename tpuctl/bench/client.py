"""Sending a run's requests from this machine, and timing their chunks."""

import asyncio
import json
import time
from collections.abc import Callable

import aiohttp

from tpuctl import masking
from tpuctl.agent.machine import allow_many_files
from tpuctl.bench.figures import Measured, Sample
from tpuctl.bench.workload import Point
from tpuctl.client import answers, stream
from tpuctl.client.answers import Answer, Json
from tpuctl.client.endpoint import Http
from tpuctl.client.request_form import Prompt, RequestForm, text_of

_SILENCE_SECONDS = 3600  # with all requests sent at once, the last waits for nearly the whole run
_BUSY_SHARE = 0.8
_NO_USAGE = "The server reports no token counts, so chunks stand in for output tokens, and words for input."
_SATURATED = "This machine's CPU was nearly saturated, so latencies may be the client's and not the server's."


def run(http: Http, form: RequestForm, point: Point, progress: Callable[[str], None]) -> Measured:
    allow_many_files()
    return asyncio.run(_Run(http, form, point, progress).measure())


def _excerpt(text: str) -> str:
    return masking.masked(text)[:200]  # in this order, or the start of a secret would stay


class _Run:
    def __init__(self, http: Http, form: RequestForm, point: Point, progress: Callable[[str], None]) -> None:
        self._http = http
        self._form = form
        self._point = point
        self._progress = progress
        self._slots = asyncio.Semaphore(point.settings.concurrency or point.requests)
        self._notes: set[str] = set()
        self._finished = 0

    async def measure(self) -> Measured:
        point = self._point
        prompts = point.prompts(self._form.salted)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=60, sock_read=_SILENCE_SECONDS),
            headers=self._http.headers,
            trust_env=self._http.may_use_a_proxy,
            read_bufsize=1 << 20,
        ) as session:
            start = time.perf_counter()
            cpu = time.process_time()
            async with asyncio.TaskGroup() as group:
                tasks = []
                for prompt, due in zip(prompts, point.arrivals(), strict=True):
                    if (early := start + due - time.perf_counter()) > 0:
                        await asyncio.sleep(early)
                    tasks.append(group.create_task(self._send(session, prompt)))
            duration = time.perf_counter() - start
        if duration > 1 and time.process_time() - cpu > duration * _BUSY_SHARE:
            self._notes.add(_SATURATED)
        return Measured([task.result() for task in tasks], duration, sorted(self._notes))

    async def _send(self, session: aiohttp.ClientSession, prompt: Prompt) -> Sample:
        point = self._point
        salt = None if point.settings.reuse_cache else point.salt
        body = self._form.body(prompt, point.settings.output_tokens, ignore_eos=not point.own, salt=salt)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        async with self._slots:
            try:
                sample = await self._stream(session, self._form.path(prompt), body)
            except (aiohttp.ClientError, TimeoutError, ValueError, TypeError) as error:
                sample = Sample(_excerpt(f"{type(error).__name__}: {error}"))
        if not sample.error and sample.input_tokens <= 0:
            self._notes.add(_NO_USAGE)
            sample.input_tokens = len(text_of(prompt).split())
        self._finished += 1
        self._progress(f"{self._finished} of {point.requests} requests")
        return sample

    async def _stream(self, session: aiohttp.ClientSession, path: str, body: Json) -> Sample:
        timer = _Timer()
        parser = stream.StreamParser()
        async with session.post(self._http.address(path), json=body) as response:
            if response.status != 200:
                refusal = await response.text(errors="replace")
                return Sample(f"HTTP {response.status}: {_excerpt(refusal)}".strip())
            while not timer.error and (piece := await response.content.readany()):
                timer.record(parser.feed(piece))
        if not timer.error:
            timer.record(parser.finish())
        return timer.sample()


class _Timer:
    """Times the events of one request, from its own creation."""

    def __init__(self) -> None:
        self.error: object = None
        self._last = time.perf_counter()
        self._waits: list[float] = []  # the seconds before each chunk that has a choice
        self._chunks_with_text = 0
        self._with_usage: Answer | None = None
        self._finished = False

    def record(self, events: list[bytes]) -> None:
        for event in events:
            now = time.perf_counter()
            if event == stream.DONE:
                self._finished = True
                continue
            chunk = answers.read(event)
            if chunk.error:
                self.error = chunk.error
                return
            if chunk.usage:
                self._with_usage = chunk
            if chunk.choice is not None:
                self._waits.append(now - self._last)
                self._last = now
                self._chunks_with_text += bool(chunk.text)
                self._finished |= bool(chunk.finish_reason)

    def sample(self) -> Sample:
        if self.error:
            return Sample(f"In mid-stream: {_excerpt(json.dumps(self.error))}")
        if not self._waits:
            return Sample("The answer was not a stream of tokens.")
        if not self._finished:
            return Sample("The stream was cut short.")
        sample = Sample(ttft=self._waits[0], itls=self._waits[1:], output_tokens=self._chunks_with_text)
        if self._with_usage:
            sample.input_tokens = self._with_usage.input_tokens
            sample.output_tokens = self._with_usage.output_tokens or self._chunks_with_text
        return sample
