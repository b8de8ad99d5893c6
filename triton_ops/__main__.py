from triton_ops.cli.main import main

main()
