"""Loop IR to LLVM text to object code, and the generated code that every model relies on."""

from tensmith.codegen.emit import to_llvm
from tensmith.codegen.objects import assembly, compile_modules

__all__ = ["assembly", "compile_modules", "to_llvm"]
