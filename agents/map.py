"""BoundaryDPT's own search: MAP enumeration says how many of each kind go, and learned scores say which."""

from vitprune.agents.base import Searcher
from vitprune.core.config import DEPTH_ENV
from vitprune.core.plan import Floats
from vitprune.predictor.lattice import lattice_points, learn_ranking, on_lattice


class MapEnumeration(Searcher):
    environments = (DEPTH_ENV,)
    _ranking: Floats | None = None

    def search(self) -> None:
        if self.problem.ranking is None:
            if self._ranking is None:
                self._ranking = learn_ranking(self.problem)
            self.problem = on_lattice(self.problem, self._ranking)
            self._ranking = self.problem.ranking
        self.add(lattice_points(self.problem))
