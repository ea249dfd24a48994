"""Generates the default haystack: seeded prose from a context-free grammar, on topics that no needle mentions."""

import random
import re

_SYMBOL_PATTERN = re.compile(r"<(\w+)>")
# Maps a nonterminal to its alternatives, separated by "|". A capitalized reference capitalizes its expansion.
_GRAMMAR = {
    "sentence": """<Clause>.|<Clause> <when>.|<When>, <clause>.|<Clause>, <link> <clause>.|
        <Clause> <where>, <link> <clause>.|<Although> <clause>, <clause>.|<Person> <said> that <clause>.|
        "<Clause>," <said> <person>.|Nobody could say why <clause>.|<When>, <person> <moved> <where> and <did>.|
        It was <judged> that <clause> <when>.|<Clause>; <clause>.|
        There were <count> <plural> <where>, and <clause>.|"Is it true that <clause>?" asked <person>.|
        Of all the <plural> <where>, only <count> <fared>.|<Person>, who had <done> <when>, <did>.|
        In <year> <clause>, <link> <clause>.""",
    "clause": """<person> <did>|<person> <moved> <where>|<person> had <done>|the <plural> <fared>|<weather>|
        the <quality> <plural> <fared>|<person> <felt> about the <topic>|the <topic> <seemed>|
        the question of the <topic> <seemed>|<person> and <person> <did>""",
    "person": """the surveyor|the miller's widow|a young clerk|the ferryman|Mr. Ashdown|Mrs. Pellew|
        the schoolmaster|Captain Roake|the elder sister|a passing drover|the innkeeper|Doctor Lisle|the magistrate|
        her cousin|the foreman|Miss Thorne|an engineer from the coast|the new tenant|his partner|the archivist|
        one of the carters|the vicar""",
    "did": """counted the <plural>|wrote at length about the <topic>|argued over the <topic>|
        inspected the <quality> <plural>|refused to discuss the <topic>|paid for <count> <plural>|
        asked after <person>|sent word to <person>|made a sketch of the <plural>|waited for news of the <topic>|
        sold the last of the <plural>|said very little|complained of the <quality> <plural>|
        took charge of the <topic>|read the notice twice|agreed to think it over""",
    "done": """seen the <plural>|heard of the <topic>|lived <where>|quarrelled with <person>|
        promised to settle the <topic>|borrowed <count> <plural>|forgotten the <topic> entirely|worked <where>|
        given up on the <plural>""",
    "moved": "walked|lingered|rode out|stopped|was seen|set up camp|lost the way|sat down|took shelter|turned back",
    "where": """along the canal|beyond the salt marsh|at the crossroads|on the upper terraces|near the quarry|
        by the weir|across the common|below the ridge|in the next valley|outside the corn exchange|
        at the edge of the wood|among the dunes|behind the tannery|on the road to the coast|under the viaduct|
        in the lower town""",
    "when": """before dawn|by the end of the harvest|that same evening|for several weeks|after the thaw|
        in the dry season|towards noon|some years earlier|during the long frost|on market day|within the hour|
        late in the autumn|once the roads had cleared|from time to time|the following spring|as the light failed""",
    "plural": """barges|hedges|ledgers|sheep|sluices|lodgers|roofs|wells|fields|timbers|sacks|beehives|furnaces|
        footpaths|chimneys|oxen|ditches|looms|cottages|vines|pamphlets|kilns|ploughs|granaries|milestones|ropes""",
    "quality": """neglected|newer|weathered|smaller|remaining|costly|distant|damaged|borrowed|half-finished|sturdy|
        crowded|plain|famous|outlying|ill-kept""",
    "fared": """stood idle|needed attention|survived the flood|were moved uphill|changed hands|fell in value|
        were left alone|could be seen for miles|gave no trouble|had been counted twice|were taxed again|
        did better than expected""",
    "topic": """boundary|lease|drainage|election|toll|inheritance|railway|wool trade|survey|new bridge|water supply|
        grazing rights|census|shortage|repairs|timetable|subscription|lawsuit""",
    "seemed": """remained unsettled|divided the parish|was put off again|came to nothing|occupied the council|
        grew urgent|was soon forgotten|proved simpler than feared|cost more than it returned|filled the local paper""",
    "weather": """the wind dropped|rain set in from the west|the river rose|fog lay over the flats|
        the heat was oppressive|snow closed the pass|the sky cleared|the tide ran unusually high|
        thunder rolled in the hills""",
    "felt": "was uneasy|had doubts|knew nothing|spoke warmly|cared little|grew impatient|was hopeful|kept silent",
    "said": "remarked|insisted|admitted|observed|replied|explained|muttered|recalled",
    "judged": "widely believed|no secret|thought odd|later reported|a relief|unfortunate|taken for granted",
    "link": "and|but|while|although|because|so|yet|and soon afterwards|even though",
    "although": "although|since|whenever|as long as|now that|just as",
    "count": "two|three|four|five|seven|nine|a dozen|twenty|some forty|a few|a hundred",
    "year": "1794|1808|1821|1837|1846|1859|1863|1872|1888|1901",
}


def generate_filler_text(rng: random.Random, min_characters: int) -> str:
    """Return paragraphs with a total length of at least `min_characters`."""
    productions = {
        symbol: [" ".join(alternative.split()) for alternative in rule.split("|")] for symbol, rule in _GRAMMAR.items()
    }

    def expand_symbol(match: re.Match[str]) -> str:
        symbol = match[1]
        text = _SYMBOL_PATTERN.sub(expand_symbol, rng.choice(productions[symbol.lower()]))
        return text[0].upper() + text[1:] if symbol.istitle() else text

    paragraphs: list[str] = []
    num_characters = 0
    while num_characters < min_characters:
        paragraphs.append(_SYMBOL_PATTERN.sub(expand_symbol, " ".join(["<sentence>"] * rng.randint(3, 8))))
        num_characters += len(paragraphs[-1])
    return "\n\n".join(paragraphs)
