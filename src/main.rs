fn main() -> std::process::ExitCode {
    providerfs::main()
}
