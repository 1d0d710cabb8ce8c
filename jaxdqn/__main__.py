from jaxdqn.cli.main import main

raise SystemExit(main())
