from streamconv.cli.main import main

raise SystemExit(main())
