"""Samples the names and values that needles contain."""

import random
import uuid
from itertools import cycle

_FIRST_NAMES = """Agnes Boris Clara Dmitri Edith Felix Greta Hugo Irene Jasper Katya Leon Miriam Nils Odette Percy
    Ruth Silas Tessa Ulric Vera Walter Yvonne Zachary Amara Bernard Celia Dorian Esther Fergus Gloria Hector Isolde
    Julian"""
_SURNAMES = """Abbott Brandt Castillo Dunmore Eriksen Fontaine Galloway Hartley Ibarra Jennings Kowalski Lindqvist
    Moreau Nakamura Okafor Petrov Quiroga Rasmussen Sandoval Tanaka Underhill Varga Whitlock Yilmaz Zimmer Achebe
    Bellamy"""
_OBJECT_NOUNS = """accordion sundial chandelier typewriter gramophone harpoon trombone sewing-machine microscope
    weathervane canoe birdcage chessboard cauldron tricycle hourglass samovar banjo crossbow abacus barometer
    wheelbarrow xylophone doorknob gargoyle lighthouse snowman cactus pineapple windmill submarine volcano octopus
    scarecrow harp trophy"""
OBJECT_NOUNS = [noun.replace("-", " ") for noun in _OBJECT_NOUNS.split()]
_OCCUPATIONS = """cobbler mends shoes|beekeeper collects honey|dentist fills teeth|butcher sells meat|barber cuts hair|
    postman delivers letters|astronomer studies stars|fisherman catches trout|jeweller sets diamonds|
    blacksmith forges iron|chef cooks dinners|optician fits glasses|vet treats animals|miner digs coal|
    novelist writes books|potter shapes clay|architect designs houses|brewer makes beer|soldier fights wars|
    priest says mass|mechanic repairs cars|gardener prunes roses|lawyer argues cases|actor performs plays|
    photographer takes pictures|electrician installs wiring|banker lends money|midwife helps births|
    sculptor carves statues|lumberjack fells trees|waiter serves tables|composer creates symphonies|
    detective solves crimes"""
# Maps an occupation to a paraphrase that shares no word with it.
OCCUPATION_PARAPHRASES = dict(entry.strip().split(" ", 1) for entry in _OCCUPATIONS.split("|"))


def generate_uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def sample_values(kind: str, count: int, rng: random.Random) -> list[str]:
    if kind == "number":
        return [str(number) for number in rng.sample(range(10**6, 10**7), count)]
    if kind == "uuid":
        return [generate_uuid(rng) for _ in range(count)]
    return rng.sample(OBJECT_NOUNS, count)


def sample_names(count: int, rng: random.Random) -> list[str]:
    """Return `count` full names with distinct first names. Surnames repeat only once all have been used."""
    surnames = rng.sample(_SURNAMES.split(), len(_SURNAMES.split()))
    first_names = rng.sample(_FIRST_NAMES.split(), count)
    return [f"{first_name} {surname}" for first_name, surname in zip(first_names, cycle(surnames))]
