from triton_ops.cli.main import main

if __name__ == "__main__":
    main()
