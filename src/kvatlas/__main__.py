from kvatlas.cli import main

main()
