"""Synthetic dense text: records in common file and tool-output formats, with questions about their fields."""

import json
import random
from collections.abc import Callable, Iterator
from itertools import count

from kvcompact.training.facts import FactGenerator, SyntheticFact, split_options

# The field names for each kind of value.
FIELD_NAMES = {
    "number": split_options("account|count|port|size|zip|serial|pid|bytes|phone|quantity|seq"),
    "uuid": split_options("uuid|request_id|guid"),
    "code": split_options("id|sku|ref|hash|token|order_id|build|ticket|etag"),
    "word": split_options("tag|label|group|status|role|topic|queue"),
    "date": split_options("created|due|updated_at|expires|date"),
    "amount": split_options("price|total|fee|balance"),
    "address": split_options("contact|source|target|location"),
    "name": split_options("name|owner|author|customer|user"),
    "city": split_options("city|region|origin|site"),
    "thing": split_options("item|product|title"),
}
KIND_WEIGHTS = (5, 1, 5, 2, 2, 2, 2, 2, 1, 1)
QUESTIONS = split_options(
    """What is the {field} of {key}?|Look up the {field} for {key_field} {key}.|Which {field} is listed for {key}?|
    In the data above, what {field} does {key} have?"""
)
ANSWER_PREFIXES = split_options(
    "The {field} of {key} is|The {field} for {key} is|For {key_field} {key}, the {field} is"
)

Record = dict[str, str]


def _join_fields(record: Record, template: str, separator: str) -> str:
    return separator.join(template.format(name, value) for name, value in record.items())


def _parse_integers(record: Record) -> dict[str, str | int]:
    return {name: int(value) if value.isdigit() and value[0] != "0" else value for name, value in record.items()}


def _build_formats(rng: random.Random, names: list[str]) -> list[tuple[str, Callable[[Record], str]]]:
    """Return each format's header and its function that formats one record. `names[0]` is the key field."""
    key_field = names[0]
    indent = rng.choice((1, 2, 4))
    noun = rng.choice(("item", "row", "entry", "result", "node"))

    def join_non_key_fields(record: Record, template: str, separator: str) -> str:
        return _join_fields({name: value for name, value in record.items() if name != key_field}, template, separator)

    def sample_log_prefix() -> str:
        time = ":".join(f"{rng.randrange(limit):02}" for limit in (24, 60, 60))
        return f"2031-04-{rng.randint(1, 28):02} {time} {rng.choice(('INFO', 'INFO', 'WARN', 'DEBUG', 'ERROR'))}"

    def format_log_sentence(record: Record) -> str:
        fields = join_non_key_fields(record, "{} {}", ", ")
        return f"[{sample_log_prefix()}] finished {noun} {record[key_field]} with {fields}\n"

    def format_javascript(record: Record) -> str:
        return f"const {noun}{rng.randrange(99)} = make({{ {_join_fields(record, '{}: {!r}', ', ')} }});\n"

    def format_c_function(record: Record) -> str:
        return f"void add_{noun}(struct {noun} *p) {{\n" + _join_fields(record, '\tp->{} = "{}";\n', "") + "}\n\n"

    markdown_header = f"| {' | '.join(names)} |\n|{'---|' * len(names)}\n"
    fixed_width_header = "".join(f"{name.upper():18}" for name in names) + "\n"
    return [
        ("", lambda record: json.dumps(_parse_integers(record)) + "\n"),
        (f'{{"{noun}s": [', lambda record: json.dumps(_parse_integers(record)) + ", "),
        ("[", lambda record: json.dumps(record, separators=(",", ":")) + ","),
        ("[\n", lambda record: json.dumps(_parse_integers(record), indent=indent) + ",\n"),
        ("{\n", lambda record: f' "{record[key_field]}": "{record[names[1]]}",\n'),
        (f"{noun}s:\n", lambda record: "  - " + _join_fields(record, "{}: {}", "\n    ") + "\n"),
        (",".join(names) + "\n", lambda record: ",".join(record.values()) + "\n"),
        ("\t".join(names) + "\n", lambda record: "\t".join(record.values()) + "\n"),
        (markdown_header, lambda record: f"| {' | '.join(record.values())} |\n"),
        (fixed_width_header, lambda record: "".join(f"{value:16}  " for value in record.values()) + "\n"),
        ("", lambda record: f"{sample_log_prefix()} {_join_fields(record, '{}={}', ' ')}\n"),
        ("", format_log_sentence),
        ("", lambda record: f"[{record[key_field]}]\n" + join_non_key_fields(record, "{} = {}", "\n") + "\n\n"),
        ("", lambda record: f"<{noun}>" + _join_fields(record, "<{0}>{1}</{0}>", "") + f"</{noun}>\n"),
        ("", lambda record: f"INSERT INTO {noun}s ({', '.join(record)}) VALUES {tuple(record.values())};\n"),
        ("", format_javascript),
        ("", format_c_function),
        ("", lambda record: f"{record[key_field]}: {record[names[1]]}\n"),
    ]


def _sample_schema(rng: random.Random) -> dict[str, str]:
    """Return a mapping from field name to value kind. The first field is the key."""
    kinds = [rng.choice(("code", "code", "name", "name", "number", "uuid"))]
    kinds += rng.choices(list(FIELD_NAMES), KIND_WEIGHTS, k=rng.randint(1, 5))
    schema: dict[str, str] = {}
    for kind in kinds:
        # After ten collisions the name gets a suffix, because the schema may already use every name of this kind.
        names = (rng.choice(FIELD_NAMES[kind]) + "_" * (attempt > 9) for attempt in count())
        schema[next(name for name in names if name not in schema)] = kind
    return schema


def generate_records(fact_generator: FactGenerator, rng: random.Random) -> Iterator[tuple[str, list[SyntheticFact]]]:
    """Yield a header and then an infinite stream of records of one schema and format, each with its facts."""
    schema = _sample_schema(rng)
    key_field, *value_fields = schema
    header, format_record = rng.choice(_build_formats(rng, list(schema)))
    yield header, []
    while True:
        record = {name: fact_generator.sample_value(kind) for name, kind in schema.items()}
        text = format_record(record)
        facts = []
        for field in value_fields:
            if record[field] in text:
                substitutions = {"field": field, "key": record[key_field], "key_field": key_field}
                questions = tuple(question.format(**substitutions) for question in QUESTIONS)
                answer_prefixes = tuple(prefix.format(**substitutions) for prefix in ANSWER_PREFIXES)
                facts.append(SyntheticFact(text, questions, answer_prefixes, record[field]))
        yield text, facts
