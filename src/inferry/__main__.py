from inferry.cli import main

main()
