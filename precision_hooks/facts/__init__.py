"""What was asked and what was seen, as plain values. Observers make them, rules read them; none holds a tensor."""

from .engine import *
from .figures import *
from .history import *
from .matmuls import *
from .model import *
from .run import *
from .shadow import *
from .startup import *
from .steps import *
