import sys

from fbgemm_jit.cli import main

sys.exit(main())
