"""Which environment a name means, decided without importing any."""

import re
from typing import Literal

Kind = Literal["gridworld", "atari", "gymnax", "custom"]

_ATARI_GAMES = """
    Adventure AirRaid Alien Amidar Assault Asterix Asteroids Atlantis Atlantis2 Backgammon BankHeist BasicMath
    BattleZone BeamRider Berzerk Blackjack Bowling Boxing Breakout Carnival Casino Centipede ChopperCommand
    CrazyClimber Crossbow Darkchambers Defender DemonAttack DonkeyKong DoubleDunk Earthworld ElevatorAction Enduro
    Entombed Et FishingDerby FlagCapture Freeway Frogger Frostbite Galaxian Gopher Gravitar Hangman HauntedHouse
    Hero HumanCannonball IceHockey Jamesbond JourneyEscape Kaboom Kangaroo KeystoneKapers KingKong Klax Koolaid
    Krull KungFuMaster LaserGates LostLuggage MarioBros MiniatureGolf MontezumaRevenge MrDo MsPacman NameThisGame
    Othello Pacman Phoenix Pitfall Pitfall2 Pong Pooyan PrivateEye Qbert Riverraid RoadRunner Robotank Seaquest
    SirLancelot Skiing Solaris SpaceInvaders SpaceWar StarGunner Superman Surround Tennis Tetris TicTacToe3d
    TimePilot Trondead Turmoil Tutankham UpNDown Venture VideoCheckers VideoChess VideoCube VideoPinball WizardOfWor
    WordZapper YarsRevenge Zaxxon
"""
ATARI_GAMES = tuple(_ATARI_GAMES.split())
WITHOUT_FIRE = (  # Atari games in which action 1 is a move.
    *("Asterix", "CrazyClimber", "Freeway", "Frogger", "JourneyEscape", "Koolaid", "KungFuMaster", "LostLuggage"),
    *("MsPacman", "Pacman", "Skiing", "Surround", "Tutankham"),
)
MINATAR_GAMES = ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")


def squash(name: str) -> str:
    """Lower-case letters and digits only, so that spellings of one name compare equal."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def atari_game(name: str) -> str | None:
    """EnvPool's name for the game in `breakout`, `River Raid` or `ALE/Pong-v5`; None if it is no Atari game."""
    bare = squash(re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d$", "", name.strip(), flags=re.IGNORECASE))
    return next((game for game in ATARI_GAMES if game.lower() == bare), None)


def minatar_id(name: str) -> str | None:
    """The gymnax id for a bare game name such as `breakout`, if MinAtar has that game."""
    return next((f"{game}-MinAtar" for game in MINATAR_GAMES if game.lower() == squash(name)), None)


def is_minatar(env: str) -> bool:
    return kind_of(env) == "gymnax" and squash(env).endswith("minatar")


def is_bare_game(name: str) -> bool:
    """Whether `name` is an Atari game's name alone, as `Pong` is and `Pong-v5` is not."""
    return squash(name) == (atari_game(name) or "-").lower()


def has_no_chance(env: str) -> bool:
    """Whether `env` is a video game in which the same actions always give the same episode."""
    return squash(env) in ("spaceinvadersminatar", "pongmisc")


def canonical(env: str) -> str:
    """The same text for all spellings of one environment."""
    return env if is_piece(env) else atari_game(env) or squash(env)


def is_piece(name: str | None) -> bool:
    """Whether a setting names the user's own piece, as `module:name`."""
    return name is not None and re.fullmatch(r"[\w.]+:[\w.<>]+", name) is not None


def kind_of(env: str) -> Kind:
    if is_piece(env):
        return "custom"
    if squash(env) == "gridworld":
        return "gridworld"
    return "atari" if atari_game(env) else "gymnax"
