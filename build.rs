//! Compiles the protos with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = fs::read_dir("proto/lockusher/v1")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.sort();

    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_source_info(true).include_imports(true).open_files(files)?;
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(output_directory.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure().build_server(false).compile_fds(compiler.file_descriptor_set())?;

    // The servers need a second pass, because `codec_path` would apply to the clients too.
    let server_directory = output_directory.join("servers");
    fs::create_dir_all(&server_directory)?;
    tonic_prost_build::configure()
        .build_client(false)
        .codec_path("crate::proto::codec::ServerCodec")
        .extern_path(".lockusher.v1", "crate::proto")
        .out_dir(server_directory)
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
