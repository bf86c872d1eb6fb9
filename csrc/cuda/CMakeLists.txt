# mlic_fast._cuda
