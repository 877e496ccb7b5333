fn main() -> std::process::ExitCode {
    memattach::main()
}
