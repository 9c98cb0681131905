"""BoundaryDPT's own search: MAP enumeration says how many of each kind go, and learned scores say which."""

from vitprune.agents.base import Searcher
from vitprune.core.plan import Floats
from vitprune.predictor.sites.lattice import LatticeProblem, learn_ranking
from vitprune.predictor.sites.problem import SiteProblem


class MapEnumeration(Searcher):
    problem_type = SiteProblem
    _ranking: Floats | None = None

    def search(self) -> None:
        if not isinstance(self.problem, LatticeProblem):
            if self._ranking is None:
                self._ranking = learn_ranking(self.problem)
            self.problem = LatticeProblem.of(self.problem, self._ranking)
        self.add(self.problem.points().reshape(-1, self.problem.steps))
