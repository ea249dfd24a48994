"""Synthetic facts to insert into training text, each with its questions and answer prefixes.

Varied templates let the compactor generalise to facts with unseen wording. The needles of `kvcompact sweep` use none
of these templates.
"""

import random
import string
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from kvcompact.training.corpus import Corpus


def split_options(text: str) -> tuple[str, ...]:
    """Split `text` at each `|`, and normalise the whitespace of each option."""
    return tuple(" ".join(option.split()) for option in text.split("|"))


NAMES = split_options(
    """Alice|Bruno|Carmen|Deepak|Elena|Farid|Grace|Hiro|Ines|Jonas|Kemi|Liam|Maya|Noah|Olga|Pablo|Quinn|Rosa|Sam|
    Tariq|Uma|Victor|Wendy|Xavier|Yuki|Zoe|Margaret|Thomas|Henry|Sarah|Daniel|Priya|Chen|Oscar|Lucy|Peter|Nadia|
    George"""
)
CITIES = split_options(
    """Lisbon|Oslo|Nairobi|Denver|Kyoto|Lima|Cairo|Dublin|Perth|Quebec|Madrid|Seoul|Boston|Vienna|Havana|Mumbai|
    Chicago|Prague|Naples|Seattle|Helsinki|Cape Town|Buenos Aires|New Orleans|Glasgow|Istanbul|Toronto|Marseille"""
)
ADJECTIVES = split_options(
    """red|blue|green|yellow|purple|silver|golden|black|white|orange|wooden|rusty|tiny|broken|striped|ancient|velvet|
    copper|hollow|frozen|crooked|quiet|heavy|painted|woollen|glass|marble|dusty|bright|narrow|crimson|spotted|old"""
)
OBJECTS = split_options(
    """lantern|umbrella|teapot|bicycle|violin|compass|ladder|basket|mirror|kettle|notebook|hammer|scarf|clock|barrel|
    piano|suitcase|candle|telescope|blanket|drum|anchor|helmet|bucket|flowerpot|wardrobe|saddle|kite|bench|spoon|map|
    trumpet|boat|carpet|bottle|hat|ring|chair|fence|bell|camera|pillow|wagon|whistle"""
)
ANIMALS = split_options(
    """otter|falcon|badger|tortoise|parrot|fox|heron|goat|rabbit|dolphin|owl|lizard|donkey|penguin|cat|wolf|camel|
    hedgehog|sparrow|tiger|beetle|salmon|llama|spaniel"""
)
FOODS = split_options(
    """lentil soup|apple pie|grilled fish|mango|black coffee|rye bread|pickled onions|rice pudding|dumplings|
    mint tea|roast chestnuts|cheese|pancakes|lemon cake|olives|honey|fried plantain|noodles|cinnamon|peaches|
    mushroom stew|garlic"""
)
LOCATIONS = split_options(
    """attic|cellar|garden shed|library|harbour|kitchen|old mill|greenhouse|station|chapel|orchard|bakery|museum|
    barn|town hall|boathouse|market|garage|north tower|river bank|post office|hotel lobby|pantry|park"""
)
JOBS = split_options(
    """baker|surgeon|carpenter|pilot|librarian|tailor|geologist|nurse|translator|plumber|florist|judge|sailor|
    chemist|bus driver|painter|locksmith|shepherd|accountant|music teacher"""
)
PASTIMES = split_options(
    """play chess|go swimming|paint landscapes|collect stamps|climb trees|read poetry|bake bread|watch the birds|
    ride the tram|mend nets|sing in a choir|walk by the sea|grow tomatoes|fly a kite|learn Italian|carve wood"""
)
MONTHS = split_options("January|February|March|April|May|June|July|August|September|October|November|December")
DAYS = split_options("Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday")
SYLLABLES = split_options(
    "al|bar|cor|den|el|fen|gar|hol|is|jor|kal|lin|mar|nor|os|pel|ran|sol|tor|ul|ven|wick|yar|zen|a|o|i"
)

# The field names for each kind of value.
FIELD_NAMES = {
    "number": split_options(
        """account number|secret number|PIN|pass key|ticket number|serial number|order number|lucky number|
    access code|badge number|invoice number|door code|extension|record number|code|number|score|hidden value|
    special code"""
    ),
    "uuid": split_options("UUID|session id|identifier|request id|token|unique key|trace id|device id|secret uuid|key"),
    "code": split_options(
        "reference|booking code|password|licence key|commit hash|voucher|tracking code|secret code|tag"
    ),
    "word": split_options("password|code word|secret word|nickname|passphrase|call sign|keyword|label|motto|code name"),
    "date": split_options("deadline|start date|delivery date|birthday|renewal date|launch date"),
    "amount": split_options("budget|price|balance|monthly fee|refund|salary"),
    "address": split_options("contact|address|location|link"),
}
STATEMENTS = split_options(
    """The {field} for {key} is {value}.|The {field} of {key} is {value}.|{key}'s {field} is {value}.|
    The {field} for {key} is: {value}.|Note that the {field} for {key} is {value}.|
    Remember this: {key} has the {field} {value}.|For {key}, the {field} is {value}.|
    {key} was given the {field} {value}.|By the way, the {field} that belongs to {key} is {value}.|
    Important: the {field} of {key} is "{value}".|We set the {field} for {key} to {value}.|{key} {field}: {value}|
    (The {field} registered to {key} is {value}.)|According to the records, {key} uses the {field} {value}.|
    A {field} issued for {key} reads {value}.|Someone wrote down the {field} for {key}, which was {value}.|
    The {key} {field} is {value}. Keep it in mind.|{value} is the {field} for {key}.|
    Please do not forget that the new {field} for {key} will be {value}."""
)
QUESTIONS = split_options(
    """What is the {field} for {key}?|What is {key}'s {field}?|Which {field} belongs to {key}?|
    Tell me the {field} of {key}.|What {field} does the text give for {key}?|
    According to the text above, what is the {field} for {key}?|Find the {field} for {key}.|
    I forgot the {field} of {key}. What was it?"""
)
ANSWER_PREFIXES = split_options(
    """The {field} for {key} is|The {field} of {key} is|{key}'s {field} is|
    According to the text, the {field} for {key} is"""
)
# Each line has a statement, its question, and the kinds of value that the statement accepts.
PLAIN_FACTS = tuple(
    tuple(line.strip().split("|"))
    for line in """{key} keeps the spare key inside the {value}.|Where does {key} keep the spare key?|thing place
    {key}'s favourite food is {value}.|What is {key}'s favourite food?|food
    The favourite animal of {key} is the {value}.|What is the favourite animal of {key}?|animal
    {key} was born in {value}.|Where was {key} born?|city name
    Last winter {key} moved to {value}.|Where did {key} move last winter?|city
    {key} earns a living as a {value}.|How does {key} earn a living?|job
    On weekends {key} likes to {value}.|What does {key} like to do on weekends?|pastime
    The nicest way to spend a day with {key} is to {value}.|What is the nicest way to spend a day with {key}?|pastime
    {key} hid the letters behind the {value}.|Where did {key} hide the letters?|thing place
    At the fair {key} bought a {value}.|What did {key} buy at the fair?|thing animal
    {key} is allergic to {value}.|What is {key} allergic to?|food
    {key} has a dog called {value}.|What is {key}'s dog called?|name
    The meeting with {key} was moved to {value}.|When is the meeting with {key}?|day
    {key} painted the front door {value}.|How did {key} paint the front door?|adjective
    The only thing {key} is afraid of is the {value}.|What is {key} afraid of?|animal thing
    {key} will wait for us at the {value}.|Where will {key} wait?|place
    The secret ingredient in {key}'s recipe is {value}.|What is the secret ingredient in {key}'s recipe?|food word
    {key} never travels without a {value}.|What does {key} never travel without?|thing
    Everyone knows that {key} is married to {value}.|Who is {key} married to?|name
    The ship that {key} commands is named the {value}.|What is the name of {key}'s ship?|name thing
    For a birthday present, {key} asked for a {value}.|What present did {key} ask for?|thing animal
    {key} once lost a {value} on the night train.|What did {key} lose on the night train?|thing
    A {value} was the prize that {key} won.|What prize did {key} win?|thing
    Every morning {key} has {value} for breakfast.|What does {key} have for breakfast?|food
    The password that {key} whispered was {value}.|What password did {key} whisper?|word
    {key} left the car next to the {value}.|Where did {key} leave the car?|place thing
    The teacher who taught {key} to read was {value}.|Who taught {key} to read?|name
    {key} told me that the treasure lies under the {value}.|Where does {key} say the treasure lies?|thing place
    Before retiring, {key} worked as a {value} for many years.|What work did {key} do before retiring?|job
    The flag of {key} shows a {value}.|What does the flag of {key} show?|animal thing
    {key} decided to call the new shop {value}.|What did {key} call the new shop?|name word
    When it rains, {key} prefers to {value}.|What does {key} prefer to do when it rains?|pastime
    In the dream, {key} was followed by a {value}.|What followed {key} in the dream?|animal job
    {key} sent the parcel to {value} by mistake.|Where did {key} send the parcel?|city name
    It was in the {value} that {key} found the diary.|Where did {key} find the diary?|place thing
    The colour that {key} likes best is {value}.|Which colour does {key} like best?|adjective
    My neighbour {key} repaired the {value} yesterday.|What did {key} repair?|thing
    {key} said the rule is never to mention the {value}.|What must never be mentioned, according to {key}?|thing word
    The capital of the land of {key} is {value}.|What is the capital of the land of {key}?|name city
    {key} spent the whole summer studying the {value}.|What did {key} study all summer?|animal word""".splitlines()
)


@dataclass(frozen=True)
class SyntheticFact:
    statement: str
    questions: tuple[str, ...]
    answer_prefixes: tuple[str, ...]  # Alternatives for the text of the answer before `value`.
    value: str


class FactGenerator:
    def __init__(self, corpus: Corpus, rng: random.Random) -> None:
        self._corpus = corpus
        self._rng = rng
        self._words = [*corpus.distinct_words, *OBJECTS, *ANIMALS, *ADJECTIVES]

    def create_fact_sampler(self) -> Callable[[], SyntheticFact]:
        """Return a function that samples facts from one template, so that they are distractors for one another."""
        rng = self._rng
        key_kind = rng.choice(("name", "name", "name", "word", "compound", "city", "project"))
        uniform_sample = rng.random()
        if uniform_sample < 0.12:
            return self._sample_sentence_fact
        if uniform_sample < 0.47:
            statement, question, value_kinds = rng.choice(PLAIN_FACTS)
            value_kind = rng.choice(value_kinds.split())
            return lambda: self._fill_templates(statement, (question,), (), "", "name", value_kind)
        value_kind = rng.choices(tuple(FIELD_NAMES), (32, 25, 15, 14, 5, 5, 4))[0]
        statement = rng.choice(STATEMENTS)
        field_name = rng.choice(FIELD_NAMES[value_kind])
        return lambda: self._fill_templates(statement, QUESTIONS, ANSWER_PREFIXES, field_name, key_kind, value_kind)

    def _fill_templates(
        self,
        statement: str,
        questions: tuple[str, ...],
        answer_prefixes: tuple[str, ...],
        field_name: str,
        key_kind: str,
        value_kind: str,
    ) -> SyntheticFact:
        key = self.sample_value(key_kind)
        value = self.sample_value(value_kind)
        substitutions = {"field": field_name, "key": key, "value": value}
        statement_prefix = statement.partition("{value}")[0].rstrip(' "').lstrip("(")
        if "{key}" in statement_prefix:
            answer_prefixes = (*answer_prefixes, statement_prefix, statement_prefix)
        return SyntheticFact(
            statement.format(**substitutions),
            tuple(question.format(**substitutions) for question in questions),
            tuple(prefix.format(**substitutions) for prefix in answer_prefixes or ("It was the", "The answer is")),
            value,
        )

    def _sample_sentence_fact(self) -> SyntheticFact:
        """Return a corpus sentence whose second half is the value, so that its wording comes from no template."""
        sentence = self._corpus.sample_sentence(self._rng)
        if sentence is None:
            return self._fill_templates(STATEMENTS[0], QUESTIONS, ANSWER_PREFIXES, "phrase", "name", "word")
        words = sentence.split()
        answer_prefix = " ".join(words[: len(words) // 2])
        value = " ".join(words[len(words) // 2 :])
        questions = ("Complete the sentence from the text.", "What does the text say?")
        return SyntheticFact(sentence, questions, (answer_prefix,), value)

    def sample_value(self, kind: str) -> str:
        choice = self._rng.choice
        randint = self._rng.randint

        def sample_string(alphabet: str, min_length: int, max_length: int) -> str:
            return "".join(self._rng.choices(alphabet, k=randint(min_length, max_length)))

        def sample_word() -> str:
            return choice(self._words)

        def sample_name() -> str:
            return "".join(self._rng.choices(SYLLABLES, k=randint(2, 3))).title()

        samplers: dict[str, tuple[Callable[[], str], ...]] = {
            "number": (
                lambda: str(randint(10**5, 10**7)),
                lambda: str(randint(1, 9)) + sample_string(string.digits, 2, 8),
            ),
            "uuid": (lambda: str(uuid.UUID(int=self._rng.getrandbits(128), version=4)),),
            "code": (
                lambda: sample_string("0123456789abcdef", 6, 16),
                lambda: sample_string(string.ascii_uppercase + string.digits, 5, 10),
                lambda: f"{sample_string(string.ascii_uppercase, 2, 3)}-{sample_string(string.digits, 3, 6)}",
            ),
            "word": (
                sample_word,
                lambda: f"{sample_word()} {sample_word()}",
                lambda: f"{choice(ADJECTIVES)} {choice(ANIMALS + OBJECTS)}",
            ),
            "compound": (lambda: f"{sample_word()}-{sample_word()}",),
            "project": (lambda: f"{choice(('project', 'team', 'room', 'the'))} {sample_word().title()}",),
            "date": (
                lambda: f"{randint(1, 28)} {choice(MONTHS)} {randint(1950, 2040)}",
                lambda: f"{randint(1990, 2040)}-{randint(1, 12):02}-{randint(1, 28):02}",
            ),
            "amount": (lambda: f"${randint(10, 99999):,}", lambda: f"{randint(1, 999)}.{randint(0, 99):02} euros"),
            "address": (
                lambda: f"{sample_word()}@{sample_word()}.example",
                lambda: f"/{sample_word()}/{sample_word()}_{randint(1, 99)}.txt",
                lambda: f"{randint(1, 400)} {sample_name()} Street",
            ),
            "name": (lambda: choice(NAMES), sample_name, lambda: f"{choice(NAMES)} {sample_name()}"),
            "city": (lambda: choice(CITIES), sample_name),
            "thing": (
                lambda: choice(OBJECTS),
                lambda: f"{choice(ADJECTIVES)} {choice(OBJECTS)}",
                lambda: f"{choice(ADJECTIVES)} {sample_word()}",
            ),
            "animal": (lambda: choice(ANIMALS), lambda: f"{choice(ADJECTIVES)} {choice(ANIMALS)}"),
            "food": (lambda: choice(FOODS), lambda: f"{choice(FOODS)} with {choice(FOODS)}"),
            "place": (
                lambda: choice(LOCATIONS),
                lambda: f"{choice(ADJECTIVES)} {choice(OBJECTS)} in the {choice(LOCATIONS)}",
            ),
            "job": (lambda: choice(JOBS),),
            "pastime": (lambda: choice(PASTIMES), lambda: f"{choice(PASTIMES)} near the {choice(LOCATIONS)}"),
            "adjective": (lambda: choice(ADJECTIVES),),
            "day": (lambda: f"{choice(DAYS)} {choice(('morning', 'evening', 'at noon'))}", lambda: choice(MONTHS)),
        }
        return choice(samplers[kind])()
