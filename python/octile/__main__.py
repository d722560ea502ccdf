import sys

from octile._cli import main

sys.exit(main())
