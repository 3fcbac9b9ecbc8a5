from padwise.cli import main

main()
