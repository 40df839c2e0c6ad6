from tensmith.cli import main

main()
