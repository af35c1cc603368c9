"""A request's story, for a terminal."""

from datetime import UTC, datetime

from kvatlas.gateway.explaining.story import MEANINGS, Standing, Story


def tell(story: Story) -> str:
    when = datetime.fromtimestamp(story.time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    about = [story.route, story.model, story.tenant and f"tenant {story.tenant}"]
    outcome = "the client left" if story.status == 499 else f"status {story.status}"
    outcome += f" ({story.error})" * bool(story.error) + f" after {1000 * story.seconds:,.0f} ms"
    if story.first_token_seconds is not None:
        outcome += f", first token at {1000 * story.first_token_seconds:,.0f} ms"
    lines = [f"Request {story.request_id} at {when}", ", ".join(filter(None, about)), outcome]
    lines += [f"tried {one.worker}: {one.outcome}" for one in story.failed_attempts]
    if story.worker is not None:
        counts = {
            "Prompt": story.prompt_tokens,
            "Best hit on offer": story.best_tokens,
            "Predicted": story.predicted_tokens,
            "Reported": story.cached_tokens,
        }
        lines += [
            "",
            *_table([[name, "unknown" if n is None else f"{n:,}"] for name, n in counts.items()]),
            "",
        ]
        if story.cause is not None:
            lines.append(f"Cause: {_words(story.cause)}. {MEANINGS[story.cause]}")
            lines += _table(
                [[f"  {_words(c)}", f"{n:,} tokens"] for c, n in story.missed_tokens.items()]
            )
        elif story.cached_tokens is not None:
            lines.append("All that can be cached was.")
        rows = [["  Worker", "Cached", "Credited", "Requests", "Queued", "View", "Cost"]]
        for one in sorted(story.scores, key=Standing.rank):
            numbers = one.cached_tokens, one.likely_tokens, one.requests, one.queued_tokens
            name = ("* " if one.worker == story.worker else "  ") + one.worker
            rows.append(
                [
                    name,
                    *(f"{n:,}" for n in numbers),
                    one.view,
                    "busy" if one.cost is None else f"{one.cost:,.1f}".removesuffix(".0"),
                ]
            )
        lines += [""] * bool(lines[-1]) + _table(rows)
    return "\n".join(map(printable, lines))


def printable(line: str) -> str:
    """Workers choose their models' names, and a terminal would obey what is in them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def _words(name: str) -> str:
    return name.replace("_", " ")


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
